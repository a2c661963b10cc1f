// Enough of CUDA for the host's compiler to build and run the project's kernels. A block's threads are fibers that
// yield at barriers and shuffles, and blocks run one after another.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

#define MATH(name)                 \
  inline float name(float x) {     \
    return __builtin_##name##f(x); \
  }                                \
  inline double name(double x) {   \
    return __builtin_##name(x);    \
  }
#define MATH2(name)                        \
  inline float name(float x, float y) {    \
    return __builtin_##name##f(x, y);      \
  }                                        \
  inline double name(double x, double y) { \
    return __builtin_##name(x, y);         \
  }

namespace device {
// clang-format off
MATH(exp) MATH(expm1) MATH(log) MATH(log1p) MATH(sqrt) MATH(sin) MATH(cos) MATH(tanh) MATH(erfc) MATH(fabs)
MATH(floor) MATH(ceil) MATH(rint) MATH(erf) MATH(log2) MATH(log10) MATH2(pow) MATH2(fmod) MATH2(atan2)
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
// clang-format on

template <class T>
T erfinv(T x) {
  if (!(fabs(x) < 1)) return fabs(x) == 1 ? x * __builtin_inf() : __builtin_nan("");
  double low = -6;
  for (double step = 6; step > 1e-17; step /= 2) low += erf(low + step) <= x ? step : 0;
  return x == 0 ? x : low;
}

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

inline float __uint_as_float(unsigned bits) {
  return __builtin_bit_cast(float, bits);
}
inline unsigned __float_as_uint(float value) {
  return __builtin_bit_cast(unsigned, value);
}
inline float half_to_float(unsigned short bits) {
  return __builtin_bit_cast(_Float16, bits);
}
inline unsigned short float_to_half(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}
inline unsigned short float_to_bfloat(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float round_to_bfloat(float value) {
  return __uint_as_float(unsigned(float_to_bfloat(value)) << 16);
}
inline float quick_exp(float x) {
  return exp(x);
}
inline float quick_reciprocal(float x) {
  return 1 / x;
}
inline float __fadd_rn(float a, float b) {
  return a + b;
}
inline float __fmul_rn(float a, float b) {
  return a * b;
}
inline double __dadd_rn(double a, double b) {
  return a + b;
}
inline double __dmul_rn(double a, double b) {
  return a * b;
}
inline void __threadfence() {}
inline void take_turn() {}
inline unsigned long long nanoseconds() {
  static unsigned long long now;
  return now += 100000;
}
template <class T>
T atomicAdd(T* to, T value) {
  T old = *to;
  *to += value;
  return old;
}
inline void atomicMax(long long* to, long long value) {
  *to = max(*to, value);
}
inline unsigned atomicInc(unsigned* to, unsigned limit) {
  unsigned old = *to;
  *to = old >= limit ? 0 : old + 1;
  return old;
}

constexpr int MOST_THREADS = 512, STACK = 32 << 10;
static jmp_buf scheduler, fibers[MOST_THREADS];
static bool finished[MOST_THREADS];
static void (*body)();

inline void __syncthreads() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  static T values[MOST_THREADS];
  values[threadIdx.x] = value;
  __syncthreads();
  T other = values[threadIdx.x ^ mask];
  __syncthreads();
  return other;
}

inline void* dynamic_shared_memory() {
  alignas(16) static char memory[163 << 10];
  return memory;
}
inline void copy_async(void* to, const void* from, bool real) {
  real ? __builtin_memcpy(to, from, 16) : __builtin_memset(to, 0, 16);
}
inline void wait_for_copies() {
  __syncthreads();
}
inline void end_group_of_copies() {}
template <int LEFT>
void wait_for_groups_of_copies() {
  __syncthreads();
}

template <bool BFLOAT>
unsigned pair_of(float low, float high) {
  auto round = BFLOAT ? float_to_bfloat : float_to_half;
  return round(low) | unsigned(round(high)) << 16;
}

// The layouts of these are those in the PTX manual, under "Warp Level Matrix Multiply-Accumulate Instructions".
template <bool TRANSPOSED>
void load_matrices(unsigned (&to)[4], const void* row) {
  static const unsigned short* rows[MOST_THREADS];
  rows[threadIdx.x] = static_cast<const unsigned short*>(row);
  __syncthreads();
  int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const unsigned short** matrix = rows + threadIdx.x / 32 * 32 + i * 8;
    to[i] = TRANSPOSED ? matrix[pair][group] | matrix[pair + 1][group] << 16
                       : matrix[group][pair] | matrix[group][pair + 1] << 16;
  }
  __syncthreads();
}

inline unsigned transposed(unsigned pair) {
  static unsigned rows[MOST_THREADS];
  rows[threadIdx.x] = pair;
  unsigned all[4];
  load_matrices<true>(all, rows + threadIdx.x / 32 * 32 + threadIdx.x % 8 * 4);
  return all[0];
}

template <bool BFLOAT>
void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static float left[MOST_THREADS / 32][16][16], right[MOST_THREADS / 32][16][8];
  auto value = [](unsigned word, int half) {
    return BFLOAT ? __uint_as_float(word >> 16 * half << 16) : half_to_float(word >> 16 * half);
  };
  int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 8; ++i) left[warp][group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = value(a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) right[warp][pair + i % 2 + i / 2 * 8][group] = value(i / 2 ? b1 : b0, i % 2);
  __syncthreads();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) sums[i] += left[warp][group + i / 2 * 8][k] * right[warp][k][pair + i % 2];
  }
  __syncthreads();
}

static void fiber() {
  for (;;) {
    body();
    finished[threadIdx.x] = true;
    __syncthreads();
  }
}

[[gnu::noinline]] static void resume() {
  static char stacks[MOST_THREADS][STACK];
  static bool started[MOST_THREADS];
  if (_setjmp(scheduler)) return;
  if (started[threadIdx.x]) _longjmp(fibers[threadIdx.x], 1);
  started[threadIdx.x] = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = STACK};
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

static void run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) finished[i] = false;
  for (bool running = true; running;) {
    running = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!finished[threadIdx.x]) resume();
      running |= !finished[threadIdx.x];
    }
  }
}

static const char* parameters;
static unsigned long parameters_read;

template <class T>
T next_parameter() {
  T value;
  parameters_read = (parameters_read + alignof(T) - 1) / alignof(T) * alignof(T);
  __builtin_memcpy(&value, parameters + parameters_read, sizeof(T));
  parameters_read += sizeof(T);
  return value;
}

template <class... Parameter>
void call(void (*kernel)(Parameter...)) {
  struct Call {
    Call(void (*kernel)(Parameter...), Parameter... values) { kernel(values...); }
  };
  Call{(parameters_read = 0, kernel), next_parameter<Parameter>()...};  // braces fix the order of evaluation
}

inline void run_grid(void (*thread)(), unsigned columns, unsigned rows, unsigned threads, const char* packed) {
  body = thread;
  parameters = packed;
  gridDim = {columns, rows};
  blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < columns; ++blockIdx.x) run_block();
  }
}
}  // namespace device
