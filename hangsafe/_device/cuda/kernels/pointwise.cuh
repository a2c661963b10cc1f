// Walking channels-last images, any of which may be a 1 x 1 convolution that is computed on the way.
//
// A warp has 32 channels. ACROSS warps make up a block's share of the channels, which blockIdx.x picks, and tiles of
// PIXELS pixels stream past them, through STAGES buffers. A thread has V neighbouring channels of two pixels at a time.
#pragma once
#include "common.cuh"

constexpr int THREADS = 256, V = 8;

// An image's depth is the number of channels that it is a convolution of, or one of these.
constexpr int STORED = 0, ABSENT = -1;

template <int ACROSS_, int PIXELS_, int STAGES_>
struct Walk {
  static constexpr int ACROSS = ACROSS_, PIXELS = PIXELS_, STAGES = STAGES_, DOWN = THREADS / 32 / ACROSS;
  static constexpr int UNROLL = PIXELS > 32 ? 2 : 1;  // kernels with small tiles have no registers to spare
  static_assert(STAGES >= 2);
  int64 pixels;
  int channels;
  int lane = threadIdx.x % 32, tier = threadIdx.x / 32 / ACROSS;
  int first = blockIdx.x * ACROSS * 32;                    // the block's first channel
  int own = threadIdx.x / 32 % ACROSS * 32 + lane % 4 * V;  // the thread's, counted from there
  char* unused = static_cast<char*>(dynamic_shared_memory());

  // Calls `body(pixel, row)` for each 16 pixels of the warp's. The thread has `pixel` and the eighth after it, and
  // `row` is where the 16 start in the buffers. Pixels past the end are read as zeros.
  template <bool BACKWARDS, class Body, class... Image>
  __device__ void run(Body body, const Image&... images) const {
    int tiles = (pixels + PIXELS - 1) / PIXELS;
    auto top_of = [&](int tile) { return int64(BACKWARDS ? tiles - 1 - tile : tile) * PIXELS; };
    auto fetch = [&](int tile, int stage) {
      int64 top = top_of(tile);
      if (tile < tiles) (images.fetch(top, int(min(pixels - top, int64(PIXELS))), stage * PIXELS), ...);
      end_group_of_copies();
    };
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(blockIdx.y + stage * gridDim.y, stage);
    for (int tile = blockIdx.y, stage = 0, free = STAGES - 1; tile < tiles; tile += gridDim.y) {
      wait_for_groups_of_copies<STAGES - 2>();
      fetch(tile + (STAGES - 1) * gridDim.y, free);
#pragma unroll UNROLL
      for (int m = 0; m < PIXELS / 16 / DOWN; ++m) {
        int row = (m * DOWN + tier) * 16;
        body(top_of(tile) + row + lane / 4, stage * PIXELS + row);
      }
      free = stage;
      stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
  }

  __device__ int64 place_of(int64 pixel) const { return pixel * channels + first + own; }

  // Gives each thread the sum over those of its warp that have its channels.
  __device__ static float over_pixels(float value) {
    for (int step = 16; step >= 4; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
  }
};

// The buffers for WIDTH elements of each pixel. PAD keeps neighbouring pixels in different banks.
template <class T, int WIDTH, int PAD, class W>
struct Buffers {
  static constexpr int PITCH = WIDTH + PAD, PIECE = 16 / sizeof(T), PIECES = WIDTH / PIECE;
  const T* from;
  int pitch;
  T* rows;

  __device__ Buffers(W& walk, const T* from, int pitch)
      : from(from), pitch(pitch), rows(reinterpret_cast<T*>(walk.unused)) {
    walk.unused += W::STAGES * W::PIXELS * PITCH * sizeof(T);
  }

  __device__ void fetch(int64 top, int real, int to) const {
    const T* tile = from + top * pitch;
#pragma unroll
    for (int start = 0; start < W::PIXELS * PIECES; start += THREADS) {
      int row = start / PIECES + threadIdx.x / PIECES, column = threadIdx.x % PIECES * PIECE;
      if (W::PIXELS * PIECES % THREADS && row >= W::PIXELS) break;
      copy_async(rows + (to + row) * PITCH + column, tile + (row < real ? row * pitch + column : 0), row < real);
    }
  }
};

// The convolution of `values`, which have DEPTH channels. A warp keeps its 32 filters in registers.
template <class T, int DEPTH, class W>
struct Image : Buffers<T, DEPTH, 8, W> {
  static constexpr int STEPS = DEPTH / 16;
  unsigned weights[V / 2][STEPS][2];

  // The filters are dealt out to the products' columns so that a thread ends up with V neighbouring channels.
  __device__ Image(W& walk, const T* values, const T* filter) : Buffers<T, DEPTH, 8, W>(walk, values, DEPTH) {
    int lane = walk.lane, channel = walk.first + walk.own / 32 * 32 + lane / 8 * V + lane / 4 % 2;
#pragma unroll
    for (int n = 0; n < V / 2; ++n) {
      const T* row = filter + int64(channel + 2 * n) * DEPTH + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) weights[n][i / 2][i % 2] = *reinterpret_cast<const unsigned*>(row + 8 * i);
    }
  }

  __device__ void get(const W& walk, int row, float (&values)[2][V]) const {
    float sums[V / 2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      unsigned a[4];
      load_matrices<false>(a, this->rows + (row + walk.lane % 16) * this->PITCH + step * 16 + walk.lane / 16 * 8);
#pragma unroll
      for (int n = 0; n < V / 2; ++n) {
        multiply_add<same<T, bfloat16>>(sums[n], a, weights[n][step][0], weights[n][step][1]);
      }
    }
    // Rounded, so that they are the same as if they had been stored.
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float* pair = sums[i % 4] + i / 4 * 2;
      unsigned both = pair_of<same<T, bfloat16>>(pair[0], pair[1]);
      T low, high;
      low.bits = both, high.bits = both >> 16;
      values[i / 4][i % 4 * 2] = low, values[i / 4][i % 4 * 2 + 1] = high;
    }
  }
};

template <class T, class W>
struct Image<T, STORED, W> : Buffers<T, W::ACROSS * 32, 32, W> {
  __device__ Image(W& walk, const T* values, const T*)
      : Buffers<T, W::ACROSS * 32, 32, W>(walk, values + walk.first, walk.channels) {}

  __device__ void get(const W& walk, int row, float (&values)[2][V]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pack<T, V> pack = load<V>(this->rows + (row + half * 8 + walk.lane / 4) * this->PITCH + walk.own);
#pragma unroll
      for (int i = 0; i < V; ++i) values[half][i] = pack[i];
    }
  }
};

template <class T, class W>
struct Image<T, ABSENT, W> {
  __device__ Image(W&, const T*, const T*) {}
  __device__ void fetch(int64, int, int) const {}
  __device__ void get(const W&, int, float (&)[2][V]) const {}
};

template <class T>
__device__ inline Pack<unsigned, V / 2> packed(const float (&values)[V]) {
  Pack<unsigned, V / 2> pairs;
#pragma unroll
  for (int n = 0; n < V / 2; ++n) pairs[n] = pair_of<same<T, bfloat16>>(values[2 * n], values[2 * n + 1]);
  return pairs;
}

// Writes the thread's two pixels.
template <class T, class W>
__device__ inline void put(const W& walk, T* out, int64 pixel, const float (&values)[2][V]) {
#pragma unroll
  for (int half = 0; half < 2; ++half, pixel += 8) {
    if (pixel < walk.pixels) store(reinterpret_cast<unsigned*>(out + walk.place_of(pixel)), packed<T>(values[half]));
  }
}
