// Batch norm, fused with an add and a ReLU, on channels-last data: (rows, channels).
//
// A thread keeps V channels and strides over rows. A block is LANES such threads wide. Each direction takes two
// passes: the reduction walks the rows backwards and the second pass forwards, so that each starts on the rows that
// the kernel before it left in the L2 cache.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int UNROLL = 4;

template <int V, int LANES>
struct Place {
  static constexpr int HEIGHT = THREADS / LANES;
  int channel;
  int64 first_row, row_step;
  bool active;

  __device__ explicit Place(int channels)
      : channel((blockIdx.x * LANES + threadIdx.x % LANES) * V),
        first_row(int64(blockIdx.y) * HEIGHT * UNROLL + threadIdx.x / LANES),
        row_step(int64(gridDim.y) * HEIGHT * UNROLL),
        active(channel < channels) {}
};

// Adds every thread's two sums per channel to the totals, and says whether this block was the last of its channels.
// `scratch` has a ticket for each column of blocks, then two rows of totals. They are doubles, so the order in which
// blocks arrive does not show in a float.
template <int V, int LANES, class C>
__device__ inline bool add_to_totals(C (&sums)[2][V], double* scratch, int channels) {
  constexpr int WIDTH = LANES * V;
  __shared__ C partial[THREADS / 32][2][WIDTH];
#pragma unroll
  for (int i = 0; i < 2 * V; ++i) {
    C sum = sums[i / V][i % V];
    for (int step = 16; step >= LANES; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 < LANES) partial[threadIdx.x / 32][i / V][threadIdx.x % 32 * V + i % V] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * WIDTH; i += THREADS) {
    C sum = 0;
    for (int warp = 0; warp < THREADS / 32; ++warp) sum += partial[warp][i / WIDTH][i % WIDTH];
    int channel = blockIdx.x * WIDTH + i % WIDTH;
    if (channel < channels) atomicAdd(scratch + gridDim.x + i / WIDTH * channels + channel, double(sum));
  }
  return is_last_block(scratch + blockIdx.x, gridDim.y);
}

template <class C>
__device__ inline void write_statistics(C* statistics, int channels, int channel, C mean, C variance, C eps,
                                        const C* weight, const C* bias) {
  C inverse_std = 1 / sqrt(variance + eps);
  statistics[channel] = mean;
  statistics[channels + channel] = inverse_std;
  statistics[2 * channels + channel] = weight ? weight[channel] * inverse_std : inverse_std;
  statistics[3 * channels + channel] = bias ? bias[channel] : 0;
}

// A negative `momentum` asks for the plain average over `batches`, which the caller has then already advanced.
template <class T, int V, int LANES>
__global__ void __launch_bounds__(THREADS)
    norm_statistics(Mark mark, const T* x, const Working<T>* weight, const Working<T>* bias, Working<T>* running_mean,
                    Working<T>* running_var, int64* batches, Working<T>* statistics, double* scratch, int64 rows,
                    int channels, double momentum, double eps) {
  begin(mark);
  using C = Working<T>;
  Place<V, LANES> place(channels);
  C sums[2][V] = {};
  if (place.active) {
    // Sums are taken around the first row, so that a large mean does not swallow a small variance.
    Pack<T, V> origin = load<V>(x + place.channel);
    for (int64 row = place.first_row; row < rows; row += place.row_step) {
      Pack<T, V> values[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        int64 from_end = rows - 1 - row - u * place.HEIGHT;
        values[u] = from_end >= 0 ? load<V>(x + from_end * channels + place.channel) : origin;
      }
#pragma unroll
      for (int i = 0; i < UNROLL * V; ++i) {
        C offset = C(values[i / V][i % V]) - C(origin[i % V]);
        sums[0][i % V] += offset;
        sums[1][i % V] += offset * offset;
      }
    }
  }
  if (!add_to_totals<V, LANES>(sums, scratch, channels)) return;
  int channel = blockIdx.x * LANES * V + threadIdx.x;
  if (threadIdx.x >= LANES * V || channel >= channels) return;
  double* totals = scratch + gridDim.x + channel;
  double offset = take_total(totals) / rows;
  double variance = take_total(totals + channels) / rows - offset * offset;
  if (variance < 0) variance = 0;
  C mean = C(x[channel]) + offset;
  write_statistics<C>(statistics, channels, channel, mean, variance, eps, weight, bias);
  if (!running_mean) return;
  C share = momentum < 0 ? 1.0 / *batches : momentum;
  running_mean[channel] = (1 - share) * running_mean[channel] + share * mean;
  running_var[channel] = (1 - share) * running_var[channel] + share * C(variance * rows / (rows - 1));
  if (channel == 0 && batches && momentum >= 0) ++*batches;
}

template <class C>
__global__ void norm_running_statistics(Mark mark, const C* mean, const C* variance, const C* weight, const C* bias,
                                        C* statistics, int channels, double eps) {
  begin(mark);
  int channel = thread_index();
  if (channel >= channels) return;
  write_statistics<C>(statistics, channels, channel, mean[channel], variance[channel], eps, weight, bias);
}

// `mask` gets a byte for each V elements, with a bit for each that the ReLU let through.
template <class T, int V, int LANES, bool SKIP, bool RELU>
__global__ void __launch_bounds__(THREADS) norm_apply(Mark mark, const T* x, const T* skip,
                                                      const Working<T>* statistics, T* out, uint8* mask, int64 rows,
                                                      int channels) {
  begin(mark);
  using C = Working<T>;
  Place<V, LANES> place(channels);
  if (!place.active) return;
  Pack<C, V> mean = load<V>(statistics + place.channel);
  Pack<C, V> scale = load<V>(statistics + 2 * channels + place.channel);
  Pack<C, V> bias = load<V>(statistics + 3 * channels + place.channel);
  for (int64 row = place.first_row; row < rows; row += place.row_step) {
    Pack<T, V> values[UNROLL], skips[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.HEIGHT >= rows) break;
      int64 at = (row + u * place.HEIGHT) * channels + place.channel;
      values[u] = load<V>(x + at);
      if (SKIP) skips[u] = load<V>(skip + at);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.HEIGHT >= rows) break;
      int64 at = (row + u * place.HEIGHT) * channels + place.channel;
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        C value = (C(values[u][i]) - mean[i]) * scale[i] + bias[i];
        if (SKIP) value += C(skips[u][i]);
        bool blocked = RELU && value <= 0;
        bits |= unsigned(!blocked) << i;
        values[u][i] = T(blocked ? C(0) : value);
      }
      store(out + at, values[u]);
      if (RELU && mask) mask[uint64(at) / V] = bits;
    }
  }
}

// The output's gradient is `grad` (plus `more`), through the mask. `combined` may ask for it to be written out.
template <class T, int V, int LANES, bool MORE, bool MASK>
__global__ void __launch_bounds__(THREADS)
    norm_sums(Mark mark, const T* grad, const T* more, const uint8* mask, const T* x, const Working<T>* statistics,
              T* combined, Working<T>* weight_grad, Working<T>* bias_grad, double* scratch, int64 rows, int channels) {
  begin(mark);
  using C = Working<T>;
  Place<V, LANES> place(channels);
  C sums[2][V] = {};
  if (place.active) {
    Pack<C, V> mean = load<V>(statistics + place.channel);
    for (int64 row = place.first_row; row < rows; row += place.row_step) {
      Pack<T, V> grads[UNROLL], mores[UNROLL], values[UNROLL];
      unsigned bits[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (row + u * place.HEIGHT >= rows) break;
        int64 at = (rows - 1 - row - u * place.HEIGHT) * channels + place.channel;
        grads[u] = load<V>(grad + at);
        values[u] = load<V>(x + at);
        if (MORE) mores[u] = load<V>(more + at);
        if (MASK) bits[u] = mask[uint64(at) / V];
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (row + u * place.HEIGHT >= rows) break;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          C value = MORE ? C(grads[u][i]) + C(mores[u][i]) : C(grads[u][i]);
          if (MASK && !(bits[u] >> i & 1)) value = 0;
          grads[u][i] = T(value);
          sums[0][i] += value;
          sums[1][i] += value * (C(values[u][i]) - mean[i]);
        }
        if (combined) store(combined + (rows - 1 - row - u * place.HEIGHT) * channels + place.channel, grads[u]);
      }
    }
  }
  if (!add_to_totals<V, LANES>(sums, scratch, channels)) return;
  int channel = blockIdx.x * LANES * V + threadIdx.x;
  if (threadIdx.x >= LANES * V || channel >= channels) return;
  double* totals = scratch + gridDim.x + channel;
  bias_grad[channel] = take_total(totals);
  weight_grad[channel] = take_total(totals + channels) * statistics[channels + channel];
}

// `share` is 1 / count for the batch's own statistics, and 0 for running ones, which do not depend on the input.
template <class T, int V, int LANES, bool MASK>
__global__ void __launch_bounds__(THREADS)
    norm_input_gradient(Mark mark, const T* grad, const uint8* mask, const T* x, const Working<T>* statistics,
                        const Working<T>* weight_grad, const Working<T>* bias_grad, T* out, int64 rows, int channels,
                        double share) {
  begin(mark);
  using C = Working<T>;
  Place<V, LANES> place(channels);
  if (!place.active) return;
  Pack<C, V> mean = load<V>(statistics + place.channel);
  Pack<C, V> slope = load<V>(statistics + channels + place.channel);
  Pack<C, V> scale = load<V>(statistics + 2 * channels + place.channel);
  Pack<C, V> along = load<V>(weight_grad + place.channel);
  Pack<C, V> level = load<V>(bias_grad + place.channel);
#pragma unroll
  for (int i = 0; i < V; ++i) {
    slope[i] = share == 0 ? 0 : slope[i] * along[i] * C(share);
    level[i] = share == 0 ? 0 : level[i] * C(share);
  }
  for (int64 row = place.first_row; row < rows; row += place.row_step) {
    Pack<T, V> grads[UNROLL], values[UNROLL];
    unsigned bits[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.HEIGHT >= rows) break;
      int64 at = (row + u * place.HEIGHT) * channels + place.channel;
      grads[u] = load<V>(grad + at);
      values[u] = load<V>(x + at);
      if (MASK) bits[u] = mask[uint64(at) / V];
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.HEIGHT >= rows) break;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        C value = MASK && !(bits[u] >> i & 1) ? C(0) : C(grads[u][i]);
        grads[u][i] = T((value - level[i] - (C(values[u][i]) - mean[i]) * slope[i]) * scale[i]);
      }
      store(out + (row + u * place.HEIGHT) * channels + place.channel, grads[u]);
    }
  }
}
