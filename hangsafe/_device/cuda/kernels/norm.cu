// Batch norm, fused with an add and a ReLU, on channels-last data: (rows, channels).
//
// A thread keeps V channels and strides over rows. A block is LANES such threads wide. Each direction takes two
// passes: the reduction walks the rows backwards and the second pass forwards, so that each starts on the rows that
// the kernel before it left in the L2 cache.
#include "norm.cuh"

constexpr int THREADS = 256;

template <int V, int UNROLL>
struct Place {
  int height, channel;
  int64 first_row, row_step;
  bool active;

  __device__ Place(int channels, int lanes)
      : height(unsigned(THREADS) / lanes),
        channel((blockIdx.x * lanes + threadIdx.x % lanes) * V),
        first_row(int64(blockIdx.y) * height * UNROLL + threadIdx.x / lanes),
        row_step(int64(gridDim.y) * height * UNROLL),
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

// One channel's parameters. They are read before the sums are known, since a kernel's last few loads are all latency.
template <class C>
struct Channel {
  C weight, bias, running_mean, running_var, share;

  // A negative `momentum` asks for the plain average over `batches`, which the caller has then already advanced.
  __device__ Channel(int at, const C* weights, const C* biases, const C* means, const C* variances,
                     const int64* batches, double momentum)
      : weight(weights ? weights[at] : 1),
        bias(biases ? biases[at] : 0),
        running_mean(means ? means[at] : 0),
        running_var(means ? variances[at] : 0),
        share(momentum < 0 ? 1 / C(*batches) : C(momentum)) {}

  __device__ void write_statistics(C* to, int channels, C mean, C variance, C eps) const {
    C inverse_std = 1 / sqrt(variance + eps);
    to[0] = mean;
    to[channels] = inverse_std;
    to[2 * channels] = weight * inverse_std;
    to[3 * channels] = bias;
  }

  // From the batch's mean distance and mean squared distance to `origin`.
  __device__ void finish(int at, int channels, C origin, double offset, double square, int64 rows, C eps, C* statistics,
                         C* means, C* variances) const {
    C mean = origin + offset, variance = square - offset * offset;
    if (variance < 0) variance = 0;
    write_statistics(statistics + at, channels, mean, variance, eps);
    if (!means) return;
    means[at] = (1 - share) * running_mean + share * mean;
    variances[at] = (1 - share) * running_var + share * variance * (C(rows) / C(rows - 1));
  }
};

__device__ inline void count_batch(int64* batches, double momentum) {
  bool is_first = (threadIdx.x | blockIdx.x | blockIdx.y) == 0;
  if (is_first && batches && momentum >= 0) atomicAdd(reinterpret_cast<uint64*>(batches), 1ull);
}

template <class T, int V, int LANES, int UNROLL>
__global__ void __launch_bounds__(THREADS)
    norm_statistics(Mark mark, const T* x, const Working<T>* weight, const Working<T>* bias, Working<T>* running_mean,
                    Working<T>* running_var, int64* batches, Working<T>* statistics, double* scratch, int64 rows,
                    int channels, double momentum, double eps) {
  begin(mark);
  using C = Working<T>;
  Place<V, UNROLL> place(channels, LANES);
  int channel = blockIdx.x * LANES * V + threadIdx.x, clamped = min(channel, channels - 1);
  Channel<C> own(clamped, weight, bias, running_mean, running_var, batches, momentum);
  C own_origin = x[clamped];
  count_batch(batches, momentum);
  C sums[2][V] = {};
  if (place.active) {
    // Sums are taken around the first row, so that a large mean does not swallow a small variance.
    Pack<T, V> origin = load<V>(x + place.channel);
    for (int64 row = place.first_row; row < rows; row += place.row_step) {
      Pack<T, V> values[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        int64 from_end = rows - 1 - row - u * place.height;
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
  if (threadIdx.x >= LANES * V || channel >= channels) return;
  double share = 1.0 / rows;
  Pack<double, 2> totals = take_totals(scratch + gridDim.x + channel, channels);
  own.finish(channel, channels, own_origin, totals[0] * share, totals[1] * share, rows, eps, statistics, running_mean,
             running_var);
}

// The same from a convolution's `moments`: for each of its blocks and each 4 channels, 4 sums and 4 sums of squares.
// A block does 4 channels.
template <class C>
__global__ void norm_from_moments(Mark mark, const float* moments, const C* weight, const C* bias, C* running_mean,
                                  C* running_var, int64* batches, C* statistics, int parts, int64 rows, int channels,
                                  double momentum, double eps) {
  begin(mark);
  __shared__ double partial[THREADS / 32][8];
  int channel = blockIdx.x * 4 + threadIdx.x % 4;
  Channel<C> own(channel, weight, bias, running_mean, running_var, batches, momentum);
  count_batch(batches, momentum);
  double total = 0, share = 1.0 / rows;
#pragma unroll 16
  for (int part = threadIdx.x / 8; part < parts; part += THREADS / 8) {
    total += moments[int64(part) * 2 * channels + blockIdx.x * 8 + threadIdx.x % 8];
  }
  for (int step = 16; step >= 8; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  if (threadIdx.x % 32 < 8) partial[threadIdx.x / 32][threadIdx.x % 8] = total;
  __syncthreads();
  if (threadIdx.x >= 4) return;
  double sum = 0, square = 0;
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    sum += partial[warp][threadIdx.x];
    square += partial[warp][4 + threadIdx.x];
  }
  own.finish(channel, channels, 0, sum * share, square * share, rows, eps, statistics, running_mean, running_var);
}

template <class C>
__global__ void norm_running_statistics(Mark mark, const C* mean, const C* variance, const C* weight, const C* bias,
                                        C* statistics, int channels, double eps) {
  begin(mark);
  int channel = thread_index();
  if (channel >= channels) return;
  Channel<C> own(channel, weight, bias, mean, variance, nullptr, 0);
  own.write_statistics(statistics + channel, channels, own.running_mean, own.running_var, eps);
}

enum Skip { no_skip, plain_skip, normalized_skip };

// `mask` gets a byte for each V elements, with a bit for each that the ReLU let through. In the second passes `lanes`
// is no template argument, so that a cold start has fewer instances to compile.
template <class T, int V, int UNROLL, Skip SKIP, bool RELU>
__global__ void __launch_bounds__(THREADS)
    norm_apply(Mark mark, const T* x, const Working<T>* statistics, const T* skip, const Working<T>* skip_statistics,
               T* out, uint8* mask, int64 rows, int channels, int lanes) {
  using C = Working<T>;
  Place<V, UNROLL> place(channels, lanes);
  begin(mark);
  if (!place.active) return;
  Normalizer<C, V> normalize, normalize_skip;
  normalize.fetch(statistics, place.channel, channels);
  if (SKIP == normalized_skip) normalize_skip.fetch(skip_statistics, place.channel, channels);
  for (int64 row = place.first_row; row < rows; row += place.row_step) {
    Pack<T, V> values[UNROLL], skips[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.height >= rows) break;
      int64 at = (row + u * place.height) * channels + place.channel;
      values[u] = load<V>(x + at);
      if (SKIP) skips[u] = load<V>(skip + at);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.height >= rows) break;
      int64 at = (row + u * place.height) * channels + place.channel;
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        C value = normalize(i, values[u][i]);
        if (SKIP) value += SKIP == normalized_skip ? normalize_skip(i, skips[u][i]) : C(skips[u][i]);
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
template <class T, int V, int LANES, int UNROLL, bool MORE, bool MASK>
__global__ void __launch_bounds__(THREADS)
    norm_sums(Mark mark, const T* grad, const T* more, const uint8* mask, const T* x, const Working<T>* statistics,
              T* combined, Working<T>* weight_grad, Working<T>* bias_grad, double* scratch, int64 rows, int channels) {
  begin(mark);
  using C = Working<T>;
  Place<V, UNROLL> place(channels, LANES);
  int channel = blockIdx.x * LANES * V + threadIdx.x;
  C inverse_std = statistics[channels + min(channel, channels - 1)];
  C sums[2][V] = {};
  if (place.active) {
    Pack<C, V> mean = load<V>(statistics + place.channel);
    for (int64 row = place.first_row; row < rows; row += place.row_step) {
      Pack<T, V> grads[UNROLL], mores[UNROLL], values[UNROLL];
      unsigned bits[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (row + u * place.height >= rows) break;
        int64 at = (rows - 1 - row - u * place.height) * channels + place.channel;
        grads[u] = load<V>(grad + at);
        values[u] = load<V>(x + at);
        if (MORE) mores[u] = load<V>(more + at);
        if (MASK) bits[u] = mask[uint64(at) / V];
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (row + u * place.height >= rows) break;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          C value = MORE ? C(grads[u][i]) + C(mores[u][i]) : C(grads[u][i]);
          if (MASK && !(bits[u] >> i & 1)) value = 0;
          grads[u][i] = T(value);
          sums[0][i] += value;
          sums[1][i] += value * (C(values[u][i]) - mean[i]);
        }
        if (combined) store(combined + (rows - 1 - row - u * place.height) * channels + place.channel, grads[u]);
      }
    }
  }
  if (!add_to_totals<V, LANES>(sums, scratch, channels)) return;
  if (threadIdx.x >= LANES * V || channel >= channels) return;
  Pack<double, 2> totals = take_totals(scratch + gridDim.x + channel, channels);
  bias_grad[channel] = totals[0];
  weight_grad[channel] = totals[1] * inverse_std;
}

template <class T, int V, int UNROLL, bool MASK>
__global__ void __launch_bounds__(THREADS)
    norm_input_gradient(Mark mark, const T* grad, const uint8* mask, const T* x, const Working<T>* statistics,
                        const Working<T>* weight_grad, const Working<T>* bias_grad, T* out, int64 rows, int channels,
                        int lanes, double share) {
  using C = Working<T>;
  Place<V, UNROLL> place(channels, lanes);
  begin(mark);
  if (!place.active) return;
  InputGradient<C, V> gradient;
  gradient.fetch(statistics, weight_grad, bias_grad, place.channel, channels, share);
  for (int64 row = place.first_row; row < rows; row += place.row_step) {
    Pack<T, V> grads[UNROLL], values[UNROLL];
    unsigned bits[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.height >= rows) break;
      int64 at = (row + u * place.height) * channels + place.channel;
      grads[u] = load<V>(grad + at);
      values[u] = load<V>(x + at);
      if (MASK) bits[u] = mask[uint64(at) / V];
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (row + u * place.height >= rows) break;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        C value = MASK && !(bits[u] >> i & 1) ? C(0) : C(grads[u][i]);
        grads[u][i] = T(gradient(i, value, values[u][i]));
      }
      store(out + (row + u * place.height) * channels + place.channel, grads[u]);
    }
  }
}
