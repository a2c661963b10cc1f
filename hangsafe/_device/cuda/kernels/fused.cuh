// What generated kernels are written with. fusion/source.py says what V, K, E, LANES and TIERS are.
#pragma once
#include "ops.cuh"

#define PACKS _Pragma("unroll") for (int k = 0; k < K; ++k)
#define WIDTH _Pragma("unroll") for (int j = 0; j < V; ++j)
#define EACH _Pragma("unroll") for (int i = 0; i < E; ++i)

union Word {
  unsigned narrow;
  uint64 wide;
  int64 integer;
  float single;
  double real;
  unsigned divisor[2];  // a multiplier and a shift
};

template <int N>
struct Words {
  Word of[N];
};

// Granlund and Montgomery's division by an invariant integer, for an index below 2 ^ 31.
__device__ inline unsigned quotient(unsigned index, const Word& by) {
  return (unsigned(uint64(index) * by.divisor[0] >> 32) + index) >> by.divisor[1];
}

template <class T>
__device__ inline Working<T> widen(T value) {
  return Working<T>(value);
}

// Each result is rounded as if it had been stored, so that it is the same wherever it is computed again.
template <class T, class From>
__device__ inline Working<T> rounded(From value) {
  if constexpr (same<T, bfloat16>) {
    return round_to_bfloat(float(value));
  } else {
    return Working<T>(convert<T>(value));
  }
}

// For a value that has been rounded.
template <class T>
__device__ inline T narrow(Working<T> value) {
  if constexpr (same<T, bfloat16>) {
    bfloat16 upper;
    upper.bits = __float_as_uint(value) >> 16;
    return upper;
  } else {
    return T(value);
  }
}

// Gives every thread of a row the result. LANES is a power of two, or whole warps.
template <class Op, int LANES, int TIERS, class C, int E>
__device__ inline C along_row(const C (&values)[E]) {
  C value = values[0];
#pragma unroll
  for (int i = 1; i < E; ++i) value = Op::apply(value, values[i], C(0));
#pragma unroll
  for (int step = LANES < 32 ? LANES / 2 : 16; step; step /= 2) {
    value = Op::apply(value, __shfl_xor_sync(~0u, value, step), C(0));
  }
  if constexpr (LANES > 32) {
    constexpr int WARPS = LANES / 32;
    __shared__ C of_warp[TIERS * WARPS];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    const C* own = of_warp + threadIdx.x / LANES * WARPS;
    value = own[0];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) value = Op::apply(value, own[warp], C(0));
  }
  return value;
}

// Leaves the block's sums in the threads of its first tier.
template <int THREADS, int E>
__device__ inline void down_columns(float (&sums)[E], int tier, int lanes, int tiers) {
  __shared__ float passed[E][THREADS];
  for (int left = tiers, half; left > 1; left = half) {
    half = (left + 1) / 2;
    __syncthreads();
    if (tier >= half && tier < left) EACH passed[i][threadIdx.x] = sums[i];
    __syncthreads();
    if (tier + half < left) EACH sums[i] += passed[i][threadIdx.x + half * lanes];
  }
}
