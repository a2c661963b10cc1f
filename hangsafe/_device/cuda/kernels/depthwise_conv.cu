// Depthwise convolutions on channels-last images, with a K x K filter, a stride of S and a padding of P.
//
// A thread keeps two channels and does one tile of pixels after another. `lanes` such threads lie side by side, and a
// block has as many tiers of those as fit.
#include "fused.cuh"

constexpr int THREADS = 256, MOST_LANES = 32, WIDE = 4;

enum Result { result_output, result_image, result_filter };

// The tiles cover one image: the result, or for the filter's gradient the output's. Each reads a window of the other.
struct alignas(8) Sizes {
  int channels, lanes, tiles, down, across, height, width, other_height, other_width, unused;
};

// Calls visit(row, column, values) for the pixels of a ROWS x COLUMNS window, which has zeros outside the image.
template <int ROWS, int COLUMNS, class T, class Visit>
__device__ inline void read_window(const T* image, int top, int left, int height, int width, int channels,
                                   Visit visit) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const T* line = image + ((top + row) * width + left) * channels;
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      unsigned bits = 0;
      if (unsigned(top + row) < height && unsigned(left + column) < width) {
        bits = *reinterpret_cast<const unsigned*>(line + column * channels);
      }
      Pack<float, 2> values = {{__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)}};
      if (same<T, float16>) values = {{half_to_float(bits), half_to_float(bits >> 16)}};
      visit(row, column, values);
    }
  }
}

// `given` is the filter, or for the filter's gradient the output's. Each row of blocks leaves its share of `sums`:
// of that gradient, or of the output's moments as `norm_from_moments` takes them.
template <class T, int K, int S, int P, int HIGH, Result RESULT>
__global__ void __launch_bounds__(THREADS, 2)
    depthwise_conv(Mark mark, const T* other, const T* given, T* out, float* sums, Sizes sizes) {
  begin(mark);
  constexpr bool BACK = RESULT == result_image;
  constexpr int TAPS = K * K, BEFORE = BACK ? (K - 1 - P) / S : P;  // rows and columns of the window before the tile's
  constexpr int ROWS = BACK ? BEFORE + (HIGH - 1 + P) / S + 1 : (HIGH - 1) * S + K;
  constexpr int COLUMNS = BACK ? BEFORE + (WIDE - 1 + P) / S + 1 : (WIDE - 1) * S + K;
  const int channels = sizes.channels, lanes = sizes.lanes, tiers = THREADS / lanes;
  const int lane = threadIdx.x % lanes, tier = threadIdx.x / lanes, channel = (blockIdx.x * lanes + lane) * 2;
  const bool active = tier < tiers && channel < channels;

  float filter[2][TAPS] = {}, moments[4] = {};
  if constexpr (RESULT != result_filter) {
    __shared__ float staged[MOST_LANES * (2 * TAPS + 1)];
    int first = blockIdx.x * lanes * 2 * TAPS, count = min(lanes * 2 * TAPS, channels * TAPS - first);
    for (int i = threadIdx.x; i < count; i += THREADS) staged[i + i / (2 * TAPS)] = given[first + i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * TAPS; ++i) filter[i / TAPS][i % TAPS] = active ? staged[lane * (2 * TAPS + 1) + i] : 0;
  }

  for (unsigned at = blockIdx.y * tiers + tier; active && at < sizes.tiles; at += gridDim.y * tiers) {
    unsigned line = at / sizes.across, image = line / sizes.down;
    int top = (line - image * sizes.down) * HIGH, left = (at - line * sizes.across) * WIDE;
    int start = image * sizes.height * sizes.width * channels + channel;
    Pack<float, 2> tile[HIGH][WIDE] = {};
    if constexpr (RESULT == result_filter) {
      read_window<HIGH, WIDE>(given + start, top, left, sizes.height, sizes.width, channels,
                              [&](int y, int x, Pack<float, 2> values) { tile[y][x] = values; });
    }
    auto multiply = [&](int row, int column, Pack<float, 2> values) {
#pragma unroll
      for (int each = 0; each < HIGH * WIDE * 2; ++each) {
        int y = each / 2 / WIDE, x = each / 2 % WIDE, c = each % 2;
        int i = BACK ? y + P - (row - BEFORE) * S : row - y * S;
        int j = BACK ? x + P - (column - BEFORE) * S : column - x * S;
        if (i < 0 || i >= K || j < 0 || j >= K) continue;
        if (RESULT == result_filter) filter[c][i * K + j] += values[c] * tile[y][x][c];
        if (RESULT != result_filter) tile[y][x][c] += values[c] * filter[c][i * K + j];
      }
    };
    read_window<ROWS, COLUMNS>(other + (image * sizes.other_height * sizes.other_width * channels + channel),
                               (BACK ? top / S : top * S) - BEFORE, (BACK ? left / S : left * S) - BEFORE,
                               sizes.other_height, sizes.other_width, channels, multiply);
#pragma unroll
    for (int each = 0; RESULT != result_filter && each < HIGH * WIDE; ++each) {
      int y = each / WIDE, x = each % WIDE;
      if (top + y >= sizes.height || left + x >= sizes.width) continue;
      Pack<T, 2> pair = {{T(tile[y][x][0]), T(tile[y][x][1])}};
      store(out + (start + ((top + y) * sizes.width + left + x) * channels), pair);
#pragma unroll
      for (int c = 0; c < 2; ++c) moments[c] += pair[c], moments[2 + c] += pair[c] * pair[c];
    }
  }

  if constexpr (RESULT == result_output) {
    down_columns<THREADS>(moments, tier, lanes, tiers);
    sums += blockIdx.y * 2 * channels + channel / 4 * 8 + channel % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (active && tier == 0) sums[i / 2 * 4 + i % 2] = moments[i];
    }
  } else if constexpr (RESULT == result_filter) {
    __shared__ float passed[TAPS][THREADS + 1];
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      __syncthreads();
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) passed[tap][threadIdx.x] = filter[c][tap];
      __syncthreads();
      for (int i = threadIdx.x; i < lanes * TAPS; i += THREADS) {
        int own = (blockIdx.x * lanes + i / TAPS) * 2 + c;
        float sum = 0;
        for (int each = 0; each < tiers; ++each) sum += passed[i % TAPS][each * lanes + i / TAPS];
        if (own < channels) sums[(blockIdx.y * channels + own) * TAPS + i % TAPS] = sum;
      }
    }
  }
}
