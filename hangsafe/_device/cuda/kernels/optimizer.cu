// Kernels that walk many arrays in one launch. A table lists the arrays, and each block does one chunk of one.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int PER_THREAD = 8;
// For a block of `optimize`, which moves no data while it finds its entry and takes its ticket.
constexpr int ROUNDS = 4;

struct Entry {
  int64 first_block, count;
  void *values, *gradient, *state[2];
  float* step;
  void* rounded;  // a 16-bit copy of the parameter to keep up to date, or null
  int64 rounded_is_bfloat, group;
};

// This block's entry, and this thread's first element of it.
__device__ inline Entry find_entry(const Entry* table, int entries, int64& first, int rounds = 1) {
  int low = 0, high = entries - 1;
  while (low < high) {
    int middle = (low + high + 1) / 2;
    if (table[middle].first_block <= blockIdx.x) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  first = (blockIdx.x - table[low].first_block) * rounds * THREADS * PER_THREAD + threadIdx.x;
  return table[low];
}

template <class C>
struct Sgd {
  C rate, decay, momentum, gain;
  bool nesterov, first;

  __device__ Sgd(const double* options, float step)
      : rate(options[0]), decay(options[1]), momentum(options[3]), gain(1 - options[4]), nesterov(options[5] != 0),
        first(step == 0) {}

  __device__ C update(C value, C gradient, C& velocity, C&, bool has_state) const {
    if (decay != 0) gradient += decay * value;
    if (has_state && momentum != 0) {
      velocity = first ? gradient : momentum * velocity + gain * gradient;
      gradient = nesterov ? gradient + momentum * velocity : velocity;
    }
    return value - rate * gradient;
  }
};

template <class C>
struct Adam {
  C shrink, decay, gain1, gain2, eps, rate, correction;

  __device__ Adam(const double* options, float step)
      : shrink(options[6] != 0 ? 1 - options[0] * options[1] : 1), decay(options[6] != 0 ? 0 : options[1]),
        gain1(1 - options[3]), gain2(1 - options[4]), eps(options[5]),
        rate(C(options[0]) / warmed(gain1, step)), correction(1 / sqrt(warmed(gain2, step))) {}

  // 1 - beta ^ (step + 1), without the cancellation.
  __device__ static C warmed(C gain, float step) { return -expm1((step + 1) * log1p(-gain)); }

  __device__ C update(C value, C gradient, C& mean, C& square, bool) const {
    if (decay != 0) gradient += decay * value;
    mean += gain1 * (gradient - mean);
    square += gain2 * (gradient * gradient - square);
    return value * shrink - rate * mean / (sqrt(square) * correction + eps);
  }
};

template <class T, template <class> class Rule>
__global__ void optimize(Mark mark, const Entry* table, int entries, const double* options, const float* skip,
                         double* scratch) {
  begin(mark);
  using C = Working<T>;
  if (skip && *skip != 0) return;
  int64 first;
  Entry entry = find_entry(table, entries, first, ROUNDS);
  options += entry.group * 8;
  Rule<C> rule(options, *entry.step);
  C sign = options[2] != 0 ? -1 : 1;
  T* parameter = static_cast<T*>(entry.values);
  C *state0 = static_cast<C*>(entry.state[0]), *state1 = static_cast<C*>(entry.state[1]);

#pragma unroll 1
  for (int round = 0; round < ROUNDS && first < entry.count; ++round, first += THREADS * PER_THREAD) {
    C values[PER_THREAD], gradients[PER_THREAD], firsts[PER_THREAD], seconds[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      int64 at = first + i * THREADS;
      if (at >= entry.count) break;
      values[i] = parameter[at];
      gradients[i] = static_cast<const T*>(entry.gradient)[at];
      firsts[i] = state0 ? state0[at] : 0;
      seconds[i] = state1 ? state1[at] : 0;
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      int64 at = first + i * THREADS;
      if (at >= entry.count) break;
      C value = rule.update(values[i], sign * gradients[i], firsts[i], seconds[i], state0);
      parameter[at] = T(value);
      if (state0) state0[at] = firsts[i];
      if (state1) state1[at] = seconds[i];
      if (entry.rounded) {
        static_cast<unsigned short*>(entry.rounded)[at] =
            entry.rounded_is_bfloat ? float_to_bfloat(value) : float_to_half(value);
      }
    }
  }
  // Other blocks read the step counts until they end.
  if (!is_last_block(scratch, gridDim.x)) return;
  for (int i = threadIdx.x; i < entries; i += THREADS) ++*table[i].step;
}

template <class T>
__global__ void scale_all(Mark mark, const Entry* table, int entries, const float* factor, float* overflow) {
  begin(mark);
  int64 first;
  Entry entry = find_entry(table, entries, first);
  T* array = static_cast<T*>(entry.values);
  Working<T> values[PER_THREAD], by = *factor;
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    if (first + i * THREADS < entry.count) values[i] = array[first + i * THREADS];
  }
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    if (first + i * THREADS >= entry.count) break;
    if (overflow && values[i] - values[i] != 0) *overflow = 1;
    array[first + i * THREADS] = T(values[i] * by);
  }
}

// Each block writes its sum of |x| ^ order, or its largest |x| when `order` is 0.
template <class T>
__global__ void partial_norms(Mark mark, const Entry* table, int entries, double* partial, double order) {
  begin(mark);
  __shared__ double shared[THREADS];
  auto merge = [order](double a, double b) { return order != 0 ? a + b : a > b || a != a ? a : b; };
  int64 first;
  Entry entry = find_entry(table, entries, first);
  double total = 0;
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    int64 at = first + i * THREADS;
    double size = at < entry.count ? fabs(Working<T>(static_cast<const T*>(entry.values)[at])) : 0;
    total = merge(total, order == 2 ? size * size : order == 0 || order == 1 ? size : pow(size, order));
  }
  for (int step = THREADS / 2; step; step /= 2) {
    if (threadIdx.x >= step && threadIdx.x < 2 * step) shared[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < step) total = merge(total, shared[threadIdx.x + step]);
  }
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}
