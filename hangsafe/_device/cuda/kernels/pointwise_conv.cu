// 1 x 1 convolutions with stride 1 from few channels. They are bound by memory, so this comes close to cuDNN, and gathers
// a batch norm's statistics on the way.
#include "pointwise.cuh"

// `moments` is as for norm_from_moments, with a part for each row of warps in the grid. `out` may be null.
template <class T, int ACROSS, int PIXELS, int STAGES, int DEPTH>
__global__ void __launch_bounds__(THREADS, 2)
    pointwise_conv(Mark mark, const T* x, const T* filter, T* out, float* moments, int64 pixels, int channels) {
  begin(mark);
  using W = Walk<ACROSS, PIXELS, STAGES>;
  W walk{pixels, channels};
  Image<T, DEPTH, W> image(walk, x, filter);
  float totals[2][V] = {};
  auto body = [&](int64 pixel, int row) {
    float values[2][V];
    image.get(walk, row, values);
#pragma unroll
    for (int i = 0; i < 2 * V; ++i) {
      totals[0][i % V] += values[i / V][i % V];
      totals[1][i % V] += values[i / V][i % V] * values[i / V][i % V];
    }
    if (out) put(walk, out, pixel, values);
  };
  walk.template run<true>(body, image);

  moments += (int64(blockIdx.y) * W::DOWN + walk.tier) * 2 * channels + 2 * (walk.first + walk.own);
#pragma unroll
  for (int i = 0; i < 2 * V; ++i) {
    float total = W::over_pixels(totals[i / 4 % 2][i / 8 * 4 + i % 4]);
    if (walk.lane < 4) moments[i] = total;
  }
}
