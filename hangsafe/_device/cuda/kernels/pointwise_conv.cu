// 1 x 1 convolutions with stride 1 from K channels, channels-last. With few channels they are bound by memory, so this
// comes close to cuDNN, and gathers a batch norm's statistics on the way.
//
// A warp keeps 32 filters in registers. ACROSS warps make up a block's share of the filters, which blockIdx.x picks,
// and tiles of PIXELS pixels stream past them. Rows in shared memory are padded as in narrow_conv.cu.
#include "common.cuh"

// `moments` is as for norm_from_moments, with a part for each row of warps in the grid.
template <class T, int K, int ACROSS, int PIXELS>
__global__ void __launch_bounds__(256)
    pointwise_conv(Mark mark, const T* x, const T* filter, T* out, float* moments, int64 pixels, int channels) {
  constexpr int THREADS = 256, DOWN = 8 / ACROSS, PITCH = K + 8, STEPS = K / 16, V = 8;
  T* tiles = static_cast<T*>(dynamic_shared_memory());
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = (blockIdx.x * ACROSS + warp % ACROSS) * 32;
  int64 top = int64(blockIdx.y) * PIXELS, stride = int64(gridDim.y) * PIXELS;
  auto fetch = [&](T* to, int64 from) {
#pragma unroll
    for (int i = threadIdx.x * 8; i < PIXELS * K; i += THREADS * 8) {
      bool real = from + i / K < pixels;
      copy_async(to + i / K * PITCH + i % K, real ? x + from * K + i : x, real);
    }
  };
  begin(mark);
  fetch(tiles, top);

  // The filters are dealt out to the products' columns so that a thread ends up with V neighbouring channels.
  unsigned weights[V / 2][STEPS][2];
#pragma unroll
  for (int n = 0; n < V / 2; ++n) {
    const T* row = filter + int64(first + lane / 8 * V + 2 * n + lane / 4 % 2) * K + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) weights[n][i / 2][i % 2] = *reinterpret_cast<const unsigned*>(row + 8 * i);
  }

  int channel = first + lane % 4 * V;
  float totals[2][V] = {};
  for (int turn = 0; top < pixels; top += stride, turn ^= 1) {
    wait_for_copies();
    if (top + stride < pixels) fetch(tiles + (turn ^ 1) * PIXELS * PITCH, top + stride);
#pragma unroll 2
    for (int m = 0; m < PIXELS / 16 / DOWN; ++m) {
      int row = (m * DOWN + warp / ACROSS) * 16;
      float sums[V / 2][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        unsigned a[4];
        load_matrices<false>(a, tiles + (turn * PIXELS + row + lane % 16) * PITCH + step * 16 + lane / 16 * 8);
#pragma unroll
        for (int n = 0; n < V / 2; ++n) {
          multiply_add<same<T, bfloat16>>(sums[n], a, weights[n][step][0], weights[n][step][1]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int64 pixel = top + row + half * 8 + lane / 4;
        if (pixel >= pixels) continue;
        Pack<T, V> values;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          float value = values[i] = T(sums[i / 2][half * 2 + i % 2]);
          totals[0][i] += value;
          totals[1][i] += value * value;
        }
        store(out + pixel * channels + channel, values);
      }
    }
  }

  moments += (int64(blockIdx.y) * DOWN + warp / ACROSS) * 2 * channels + 2 * channel;
#pragma unroll
  for (int i = 0; i < 2 * V; ++i) {
    float total = totals[i / 4 % 2][i / 8 * 4 + i % 4];
    for (int step = 16; step >= 4; step /= 2) total += __shfl_xor_sync(~0u, total, step);
    if (lane < 4) moments[i] = total;
  }
}
