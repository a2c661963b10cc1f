// 3 x 3 convolutions with stride 1 and padding 1, from C channels to C, for C of 16, 32 or 64, channels-last.
// cuDNN's tiles are far wider than that. Here a block holds whole rows of the image and the filter in shared memory.
//
// Rows in shared memory are padded by 16 bytes, so that the eight rows of a matrix fall in different banks.
#include "common.cuh"

// Copies `ROWS` rows of DEPTH channels, with a border of BORDER zero pixels left and right. `row_at` gives each row's
// number in memory, or -1 for a row of zeros.
template <int C, int DEPTH, int W, int ROWS, int BORDER, int THREADS, class T, class Rows>
__device__ inline void fetch_rows(T* to, const T* from, Rows row_at) {
  constexpr int PIECES = DEPTH / 8, SPAN = W + 2 * BORDER;
#pragma unroll
  for (int i = threadIdx.x; i < ROWS * SPAN * PIECES; i += THREADS) {
    int pixel = i / PIECES, piece = i % PIECES * 8, row = row_at(pixel / SPAN), column = pixel % SPAN - BORDER;
    bool real = row >= 0 && column >= 0 && column < W;
    copy_async(to + pixel * (DEPTH + 8) + piece, real ? from + (int64(row) * W + column) * C + piece : from, real);
  }
}

// With BACKWARD, `x` is the output's gradient and `out` the input's. A warp does 32 pixels by 16 channels.
// `moments` may ask for each block's sums and sums of squares per channel, which a batch norm can then start from.
template <class T, int C, int W, bool BACKWARD>
__global__ void __launch_bounds__(256)
    narrow_conv(Mark mark, const T* x, const T* filter, T* out, float* moments, int height) {
  constexpr int THREADS = 256, ACROSS = C / 16, DOWN = 8 / ACROSS, ROWS = 32 * DOWN / W;
  constexpr int PITCH = C + 8, FILTER_PITCH = 9 * C + 8;
  T* weights = static_cast<T*>(dynamic_shared_memory());
  T* tile = weights + C * FILTER_PITCH;
  int tiles = (height + ROWS - 1) / ROWS, image = blockIdx.x / tiles, top = blockIdx.x % tiles * ROWS;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, channel = warp % ACROSS * 16, first = warp / ACROSS * 32;
  begin(mark);

  fetch_rows<C, C, W, ROWS + 2, 1, THREADS>(
      tile, x, [&](int row) { return top + row >= 1 && top + row <= height ? image * height + top + row - 1 : -1; });
#pragma unroll
  for (int i = threadIdx.x * 8; i < 9 * C * C; i += THREADS * 8) {
    copy_async(weights + i / (9 * C) * FILTER_PITCH + i % (9 * C), filter + i, true);
  }
  const T* pixels[2];
  for (int m = 0; m < 2; ++m) {
    int pixel = min(first + 16 * m + lane % 16, ROWS * W - 1);
    pixels[m] = tile + (pixel / W * (W + 2) + pixel % W) * PITCH + lane / 16 * 8;
  }
  // Backward, the filter is transposed and turned around.
  const T* taps = BACKWARD ? weights + lane % 16 * FILTER_PITCH + channel + lane / 16 * 8
                           : weights + (channel + lane / 16 * 8 + lane % 8) * FILTER_PITCH + lane / 8 % 2 * 8;
  wait_for_copies();

  float sums[2][2][4] = {};
#pragma unroll
  for (int step = 0; step < 9 * ACROSS; ++step) {
    int tap = step / ACROSS, depth = step % ACROSS * 16;
    unsigned a[2][4], b[4];
    load_matrices<BACKWARD>(b, BACKWARD ? taps + depth * FILTER_PITCH + (8 - tap) * C : taps + tap * C + depth);
    for (int m = 0; m < 2; ++m) load_matrices<false>(a[m], pixels[m] + (tap / 3 * (W + 2) + tap % 3) * PITCH + depth);
    for (int i = 0; i < 4; ++i)
      multiply_add<same<T, bfloat16>>(sums[i / 2][i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
  }

  // Neighbouring lanes swap halves, so that each has four channels in a row and a warp writes whole sectors.
  bool odd = lane % 2;
  channel += odd * 8 + lane % 4 / 2 * 4;
  int pixel_count = min(ROWS, height - top) * W;
  float totals[8] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int pixel = first + 8 * i + lane / 4;
    Pack<T, 4> values;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float low = sums[i / 2][0][i % 2 * 2 + e], high = sums[i / 2][1][i % 2 * 2 + e];
      float other = __shfl_xor_sync(~0u, odd ? low : high, 1);
      values[e] = T(odd ? other : low);
      values[2 + e] = T(odd ? high : other);
    }
    if (pixel >= pixel_count) continue;
    store(out + ((int64(image) * height + top) * W + pixel) * C + channel, values);
    for (int e = 0; e < 4; ++e) {
      totals[e] += float(values[e]);
      totals[4 + e] += float(values[e]) * float(values[e]);
    }
  }
  if (BACKWARD || !moments) return;
  __shared__ float partial[DOWN][2 * C];
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    for (int step = 16; step >= 4; step /= 2) totals[e] += __shfl_xor_sync(~0u, totals[e], step);
    if (lane < 4) partial[warp / ACROSS][2 * channel + e] = totals[e];
  }
  __syncthreads();
  if (threadIdx.x >= 2 * C) return;
  float total = 0;
  for (int i = 0; i < DOWN; ++i) total += partial[i][threadIdx.x];
  moments[int64(blockIdx.x) * 2 * C + threadIdx.x] = total;
}

// blockIdx.y picks 16 filters by 16 channels, a warp takes one tap, and blockIdx.x a share of the pixels, whose sum it
// writes to its own row of `partial`. The batch is walked as one tall image with a row of zeros after each.
template <class T, int C, int W>
__global__ void __launch_bounds__(288)
    narrow_conv_filter_gradient(Mark mark, const T* x, const T* grad, float* partial, int images, int height) {
  constexpr int THREADS = 288, PITCH = 24, ROWS = 512 / W, PIXELS = ROWS * W, STEPS = (PIXELS + 15) / 16;
  T* grads = static_cast<T*>(dynamic_shared_memory());
  T* tile = grads + STEPS * 16 * PITCH;
  int lane = threadIdx.x % 32, tap = threadIdx.x / 32;
  int filter = blockIdx.y / (C / 16) * 16, channel = blockIdx.y % (C / 16) * 16, tall = images * (height + 1);
  for (int i = PIXELS * PITCH + threadIdx.x; i < STEPS * 16 * PITCH; i += THREADS) grads[i] = T(0.0f);
  begin(mark);

  float sums[2][2][4] = {};  // even and odd steps apart, since each product waits for the one before it
  for (int top = blockIdx.x * ROWS; top < tall; top += gridDim.x * ROWS) {
    auto row_at = [&](int row) {
      int image = unsigned(row) / (height + 1);
      return row < 0 || row >= tall || row - image * (height + 1) == height ? -1 : row - image;
    };
    fetch_rows<C, 16, W, ROWS, 0, THREADS>(grads, grad + filter, [&](int row) { return row_at(top + row); });
    fetch_rows<C, 16, W, ROWS + 2, 1, THREADS>(tile, x + channel, [&](int row) { return row_at(top + row - 1); });
    wait_for_copies();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      int pixel = min(step * 16 + lane % 16, PIXELS - 1);
      unsigned a[4], b[4];
      load_matrices<true>(a, grads + (step * 16 + lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8);
      load_matrices<true>(b, tile + ((pixel / W + tap / 3) * (W + 2) + pixel % W + tap % 3) * PITCH + lane / 16 * 8);
      for (int n = 0; n < 2; ++n) multiply_add<same<T, bfloat16>>(sums[step % 2][n], a, b[2 * n], b[2 * n + 1]);
    }
    __syncthreads();
  }
  partial += int64(blockIdx.x) * 9 * C * C + tap * C + channel + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int n = i / 2, e = i % 2 * 2;
    Pack<float, 2> pair = {{sums[0][n][e] + sums[1][n][e], sums[0][n][e + 1] + sums[1][n][e + 1]}};
    store(partial + (filter + lane / 4 + i % 2 * 8) * 9 * C + n * 8, pair);
  }
}
