// The passes of norm.cu, where an image is a 1 x 1 convolution that was never stored. Each image has two parameters: its
// values, and a filter if they are to be convolved. A block has 256 channels, and a multiprocessor to itself.
#include "norm.cuh"
#include "pointwise.cuh"

// A ReLU's mask, if there is one.
template <bool PRESENT, class W>
struct Mask : Buffers<uint8, PRESENT * 32, 0, W> {
  __device__ Mask(W& walk, const uint8* bits)
      : Buffers<uint8, PRESENT * 32, 0, W>(walk, bits + walk.first / V, walk.channels / V) {}

  __device__ void fetch(int64 top, int real, int to) const {
    if constexpr (PRESENT) Buffers<uint8, 32, 0, W>::fetch(top, real, to);
  }

  __device__ void apply(const W& walk, int row, float (&values)[2][V]) const {
#pragma unroll
    for (int half = 0; half < 2 * PRESENT; ++half) {
      unsigned bits = this->rows[(row + half * 8 + walk.lane / 4) * this->PITCH + walk.own / V];
#pragma unroll
      for (int i = 0; i < V; ++i) values[half][i] = bits >> i & 1 ? values[half][i] : 0;
    }
  }
};

template <class T, int PIXELS, int STAGES, int X, int SKIP, bool NORMALIZED_SKIP, bool RELU>
__global__ void __launch_bounds__(THREADS, 1)
    pointwise_norm_apply(Mark mark, const T* x, const T* x_filter, const T* skip, const T* skip_filter,
                         const float* statistics, const float* skip_statistics, T* out, uint8* mask, int64 pixels,
                         int channels) {
  begin(mark);
  using W = Walk<8, PIXELS, STAGES>;
  W walk{pixels, channels};
  Image<T, X, W> image(walk, x, x_filter);
  Image<T, SKIP, W> added(walk, skip, skip_filter);
  Normalizer<float, V> normalize, normalize_skip;
  normalize.fetch(statistics, walk.first + walk.own, channels);
  if (NORMALIZED_SKIP) normalize_skip.fetch(skip_statistics, walk.first + walk.own, channels);
  auto body = [&](int64 pixel, int row) {
    float values[2][V], skips[2][V];
    image.get(walk, row, values);
    added.get(walk, row, skips);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        float value = normalize(i, values[half][i]);
        if (SKIP != ABSENT) value += NORMALIZED_SKIP ? normalize_skip(i, skips[half][i]) : skips[half][i];
        bool blocked = RELU && value <= 0;
        bits |= unsigned(!blocked) << i;
        values[half][i] = blocked ? 0 : value;
      }
      if (RELU && mask && pixel + half * 8 < pixels) mask[uint64(walk.place_of(pixel + half * 8)) / V] = bits;
    }
    put(walk, out, pixel, values);
  };
  walk.template run<false>(body, image, added);
}

template <class T, int PIXELS, int STAGES, int X, int GRAD, int MORE, bool MASK>
__global__ void __launch_bounds__(THREADS, 1)
    pointwise_norm_sums(Mark mark, const T* x, const T* x_filter, const T* grad, const T* grad_filter, const T* more,
                        const T* more_filter, const uint8* mask, const float* statistics, T* combined,
                        float* weight_grad, float* bias_grad, double* scratch, int64 pixels, int channels) {
  begin(mark);
  using W = Walk<8, PIXELS, STAGES>;
  W walk{pixels, channels};
  Image<T, X, W> image(walk, x, x_filter);
  Image<T, GRAD, W> first(walk, grad, grad_filter);
  Image<T, MORE, W> second(walk, more, more_filter);
  Mask<MASK, W> relu(walk, mask);
  Pack<float, V> mean = load<V>(statistics + walk.first + walk.own);
  float sums[2][V] = {};
  auto body = [&](int64 pixel, int row) {
    float grads[2][V], values[2][V];
    first.get(walk, row, grads);
    second.get(walk, row, values);
#pragma unroll
    for (int i = 0; i < 2 * V * (MORE != ABSENT); ++i) grads[i / V][i % V] += values[i / V][i % V];
    relu.apply(walk, row, grads);
    if (combined) put(walk, combined, pixel, grads);
    image.get(walk, row, values);
#pragma unroll
    for (int i = 0; i < 2 * V; ++i) {
      sums[0][i % V] += grads[i / V][i % V];
      sums[1][i % V] += grads[i / V][i % V] * (values[i / V][i % V] - mean[i % V]);
    }
  };
  walk.template run<true>(body, image, first, second, relu);

  double* totals = scratch + gridDim.x + walk.first;
#pragma unroll
  for (int i = 0; i < 2 * V; ++i) {
    float sum = W::over_pixels(sums[i / V][i % V]);
    if (walk.lane / 4 == i % V) atomicAdd(totals + i / V * channels + walk.own + i % V, double(sum));
  }
  if (!is_last_block(scratch + blockIdx.x, gridDim.y)) return;
  Pack<double, 2> own = take_totals(totals + threadIdx.x, channels);
  int channel = walk.first + threadIdx.x;
  bias_grad[channel] = own[0];
  weight_grad[channel] = own[1] * statistics[channels + channel];
}

// Each row of blocks also leaves its share of the gradient of any `x_filter`, which saves a pass over `out`.
template <class T, int PIXELS, int STAGES, int X, int GRAD, bool MASK>
__global__ void __launch_bounds__(THREADS, 1)
    pointwise_norm_input_gradient(Mark mark, const T* x, const T* x_filter, const T* grad, const T* grad_filter,
                                  const uint8* mask, const float* statistics, const float* weight_grad,
                                  const float* bias_grad, T* out, float* shares, double share, int64 pixels,
                                  int channels) {
  begin(mark);
  using W = Walk<8, PIXELS, STAGES>;
  constexpr bool LEARNS = X > 0;
  constexpr int STEPS = LEARNS ? X / 16 : 1;
  W walk{pixels, channels};
  Image<T, X, W> image(walk, x, x_filter);
  Image<T, GRAD, W> given(walk, grad, grad_filter);
  Mask<MASK, W> relu(walk, mask);
  InputGradient<float, V> gradient;
  gradient.fetch(statistics, weight_grad, bias_grad, walk.first + walk.own, channels, share);
  float learnt[STEPS][V / 2][4] = {};  // the filters are its columns, and the image's channels its rows
  auto body = [&](int64 pixel, int row) {
    float grads[2][V], values[2][V];
    image.get(walk, row, values);
    given.get(walk, row, grads);
    relu.apply(walk, row, grads);
#pragma unroll
    for (int i = 0; i < 2 * V; ++i) grads[i / V][i % V] = gradient(i % V, grads[i / V][i % V], values[i / V][i % V]);
    put(walk, out, pixel, grads);
    if constexpr (LEARNS) {
      // Past the end the image is zero, but what was made of that may have overflowed.
      Pack<unsigned, V / 2> b[2] = {packed<T>(grads[0]), packed<T>(grads[1])};
#pragma unroll
      for (int i = 0; i < V; ++i) b[i / 4][i % 4] = transposed(pixel + i / 4 * 8 < pixels ? b[i / 4][i % 4] : 0);
      const T* start = image.rows + (row + walk.lane % 8 + walk.lane / 16 * 8) * image.PITCH + walk.lane / 8 % 2 * 8;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        unsigned a[4];
        load_matrices<true>(a, start + step * 16);
#pragma unroll
        for (int n = 0; n < V / 2; ++n) multiply_add<same<T, bfloat16>>(learnt[step][n], a, b[0][n], b[1][n]);
      }
    }
  };
  walk.template run<false>(body, image, given, relu);

  shares += (int64(blockIdx.y) * channels + walk.first + walk.own) * X + walk.lane / 4;
#pragma unroll
  for (int i = 0; i < LEARNS * STEPS * 2 * V; ++i) {
    int step = i / 16, n = i / 4 % 4;
    shares[(2 * n + i % 2) * X + step * 16 + i / 2 % 2 * 8] = learnt[step][n][i % 4];
  }
}
