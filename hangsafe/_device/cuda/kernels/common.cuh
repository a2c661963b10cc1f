// Element types, vector access, progress markers and block reductions.
//
// The launcher reads each kernel's parameter list: a pointer to const is a read, and any other pointer is a write.
#pragma once
#include "intrinsics.cuh"

using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

struct float16 {
  unsigned short bits;
  float16() = default;
  __device__ explicit float16(float value) : bits(float_to_half(value)) {}
  __device__ operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float value) : bits(float_to_bfloat(value)) {}
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <class T>
struct WorkingOf {
  using type = T;
};
template <>
struct WorkingOf<float16> {
  using type = float;
};
template <>
struct WorkingOf<bfloat16> {
  using type = float;
};
template <class T>
using Working = typename WorkingOf<T>::type;

template <class T>
constexpr bool is_float = same<Working<T>, float> || same<T, double>;

template <class To, class From>
__device__ inline To convert(From value) {
  if constexpr (same<To, From>) {
    return value;
  } else if constexpr (is_float<From> && !is_float<To> && !same<To, bool>) {
    return To(int64(Working<From>(value)));  // wraps like the host, where a narrow conversion would saturate
  } else {
    return To(Working<To>(Working<From>(value)));
  }
}

// V neighbours, moved in as few transactions as their size allows.
template <class T, int V>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T item[V];
  __device__ T& operator[](int i) { return item[i]; }
  __device__ const T& operator[](int i) const { return item[i]; }
};

template <int V, class T>
__device__ inline Pack<T, V> load(const T* from) {
  return *reinterpret_cast<const Pack<T, V>*>(from);
}

template <class T, int V>
__device__ inline void store(T* to, const Pack<T, V>& pack) {
  *reinterpret_cast<Pack<T, V>*>(to) = pack;
}

// Every kernel's first parameter: where in the journal it says that it has started, and what it writes there.
struct Mark {
  uint64* address;
  uint64 value;
};

// Every thread must call this before it touches global memory or returns.
__device__ inline void begin(const Mark& mark) {
  take_turn();
  if ((threadIdx.x | blockIdx.x | blockIdx.y) == 0 && mark.address) {
    *static_cast<volatile uint64*>(mark.address) = mark.value;
  }
}

// Leaves the op's label and the bad index where the next sync finds them.
__device__ inline void report_bad_index(uint64* fault, const Mark& mark, int64 index) {
  volatile uint64* words = fault;
  words[1] = index;
  words[0] = mark.value | 1;
}

__device__ inline int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Takes the innermost coordinate off a flat index. 64-bit division is several times slower, and rarely needed.
__device__ inline int64 peel(int64& index, int64 size) {
  int64 rest = (index | size) >> 32 ? index / size : unsigned(index) / unsigned(size);
  int64 coordinate = index - rest * size;
  index = rest;
  return coordinate;
}

// The sum over a block of whole warps, valid in thread 0.
template <class T>
__device__ inline T block_sum(T value) {
  __shared__ T of_warp[32];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < blockDim.x / 32; ++warp) value += of_warp[warp];
  }
  return value;
}

// True in the last of `blocks` blocks to get here, which sees the others' writes. Leaves the ticket at zero.
__device__ inline bool is_last_block(double* ticket, unsigned blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(reinterpret_cast<unsigned*>(ticket), blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

// Reads two totals, `apart` words apart, that blocks added to, and leaves them at zero for the next kernel.
__device__ inline Pack<double, 2> take_totals(volatile double* first, int apart) {
  Pack<double, 2> totals = {{first[0], first[apart]}};
  first[0] = 0;
  first[apart] = 0;
  return totals;
}
