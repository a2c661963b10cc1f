// A weighted sum over a rectangle of pixels, with weights that are a product of one per row and one per column.
// Average pooling, resizing and the gradients of both are this, with different tables.
#include "common.cuh"

constexpr int THREADS = 256;

// A table has a row for each output position: the first input position, the number of them, and their weights.
struct alignas(8) Sampling {
  int height, width, out_height, out_width, down_pitch, across_pitch;
};

// LANES threads share the rows of one rectangle, for when there are few outputs with large rectangles.
template <class T, int V, int LANES>
__global__ void resample(Mark mark, const T* x, const Working<T>* down, const Working<T>* across, T* out, int64 count,
                         int channels, Sampling sampling) {
  begin(mark);
  using C = Working<T>;
  constexpr int COLUMNS = THREADS / LANES;
  int lane = threadIdx.x / COLUMNS;
  int64 index = int64(blockIdx.x) * COLUMNS + threadIdx.x % COLUMNS, image = index;
  C sums[V] = {};
  if (index < count) {
    int channel = peel(image, channels / V) * V;
    across += peel(image, sampling.out_width) * sampling.across_pitch;
    down += peel(image, sampling.out_height) * sampling.down_pitch;
    int top = down[0], height = down[1], left = across[0], width = across[1];
    for (int r = lane; r < height; r += LANES) {
      const T* from = x + ((image * sampling.height + top + r) * sampling.width + left) * channels + channel;
      C row_weight = down[2 + r];
#pragma unroll 4
      for (int s = 0; s < width; ++s) {
        Pack<T, V> values = load<V>(from + int64(s) * channels);
        C weight = row_weight * across[2 + s];
        for (int i = 0; i < V; ++i) sums[i] += weight * C(values[i]);
      }
    }
  }
  if constexpr (LANES > 1) {
    __shared__ C partial[V][THREADS];
    for (int i = 0; i < V; ++i) partial[i][threadIdx.x] = sums[i];
    __syncthreads();
    if (lane != 0) return;
    for (int other = 1; other < LANES; ++other) {
      for (int i = 0; i < V; ++i) sums[i] += partial[i][other * COLUMNS + threadIdx.x];
    }
  }
  if (index >= count) return;
  Pack<T, V> result;
  for (int i = 0; i < V; ++i) result[i] = T(sums[i]);
  store(out + index * V, result);
}
