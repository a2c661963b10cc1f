// Cross-entropy over a language model's vocabulary, with no weights and no smoothing. Rows are `pitch` apart.
#include "common.cuh"

constexpr int THREADS = 512;

// One block checks the labels, and gives the loss's divisor.
template <class C>
__global__ void count_labels(Mark mark, const int64* target, C* divisor, uint64* fault, int64 rows, int classes,
                             int64 ignored, int mean) {
  begin(mark);
  int64 count = 0;
#pragma unroll 8
  for (int64 row = threadIdx.x; row < rows; row += THREADS) {
    int64 label = target[row];
    if (label != ignored && (label < 0 || label >= classes)) report_bad_index(fault, mark, label);
    count += label != ignored;
  }
  count = block_sum(count);
  if (threadIdx.x == 0) *divisor = mean ? count : 1;
}

template <class T>
__device__ inline float exp_for(float x) {
  return sizeof(T) == 2 ? quick_exp(x) : exp(x);
}

// A sum of exp(x - top), where `top` is the largest x so far.
struct Powers {
  float top = -3.402823466e38f, sum = 0;

  template <class T, int V>
  __device__ void add(const Pack<T, V>& values) {
    float highest = top;
#pragma unroll
    for (int i = 0; i < V; ++i) highest = max(highest, float(values[i]));
    sum *= exp_for<T>(top - highest);
    top = highest;
#pragma unroll
    for (int i = 0; i < V; ++i) sum += exp_for<T>(float(values[i]) - top);
  }

  // Every thread gets the block's.
  __device__ void merge() {
    __shared__ float tops[THREADS / 32], sums[THREADS / 32];
    float own = top;
    for (int step = 16; step; step /= 2) top = max(top, __shfl_xor_sync(~0u, top, step));
    sum *= exp(own - top);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) tops[threadIdx.x / 32] = top, sums[threadIdx.x / 32] = sum;
    __syncthreads();
    for (float each : tops) top = max(top, each);
    sum = sums[threadIdx.x % 16] * exp(tops[threadIdx.x % 16] - top);
    for (int step = 8; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  }
};

// A block does a row, and a thread has K packs in flight. With `out`, it also writes the row's gradient, for which the
// first `kept` packs wait in shared memory. `grad_step` is 1 for a gradient per row, and 0 for a reduced loss.
// `out` may be `logits`.
template <class T, int V, int K>
__global__ void __launch_bounds__(THREADS, 2)
    long_cross_entropy(Mark mark, const T* logits, const int64* target, const float* divisor, float* losses,
                       const float* grad, T* out, int classes, int64 pitch, int64 ignored, int grad_step, int kept) {
  begin(mark);
  auto* waiting = static_cast<Pack<T, V>*>(dynamic_shared_memory());
  int64 row = blockIdx.x, given = target[row];
  int packs = classes / V, rest = packs * V + threadIdx.x;
  int label = given != ignored && given >= 0 && given < classes ? given : -1;
  logits += row * pitch;
  float right = logits[max(label, 0)], share = *divisor, upstream = out ? grad[row * grad_step] / share : 0;
  Powers powers;
  for (int first = threadIdx.x; first < packs; first += K * THREADS) {
    Pack<T, V> values[K];
#pragma unroll
    for (int k = 0; k < K; ++k) values[k] = load<V>(logits + min(first + k * THREADS, packs - 1) * V);
#pragma unroll
    for (int k = 0, at = first; k < K && at < packs; ++k, at += THREADS) {
      powers.add(values[k]);
      if (at < kept) waiting[at] = values[k];
    }
  }
  if (rest < classes) powers.add(load<1>(logits + rest));
  powers.merge();
  float top = powers.top, log_sum = log(powers.sum);
  if (threadIdx.x == 0) losses[row] = (label < 0 ? 0 : top - right + log_sum) / share;
  if (!out) return;

  out += row * pitch;
  auto slope = [&](T value, int c) {
    return T(label < 0 ? 0.0f : upstream * (exp_for<T>(float(value) - top - log_sum) - (c == label ? 1.0f : 0.0f)));
  };
#pragma unroll 2
  for (int at = threadIdx.x; at < packs; at += THREADS) {
    Pack<T, V> values = at < kept ? waiting[at] : load<V>(logits + at * V);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = slope(values[i], at * V + i);
    store(out + at * V, values);
  }
  if (rest < classes) out[rest] = slope(logits[rest], rest);
}
