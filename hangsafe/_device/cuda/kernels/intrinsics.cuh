// All of the kernels' inline PTX. Kernels include no CUDA header, so they compile quickly and need no toolkit.
#pragma once

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short float_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// The conversion of a pair is the quicker one, and leaves a float's bits in place.
__device__ inline float round_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(value), "f"(0.0f));
  return __uint_as_float(bits);
#else
  return __uint_as_float(unsigned(float_to_bfloat(value)) << 16);
#endif
}

__device__ inline float quick_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.442695041f));
  return power;
}

__device__ inline float quick_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

__device__ inline unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline void* dynamic_shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// A kernel may be launched early. This waits until the kernels before it have ended.
//
// No kernel calls launch_dependents: placing the next one's blocks beside running ones made ResNet-110 a fifth slower.
__device__ inline void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The rest needs Ampere or later, and is launched only there.
#if __CUDA_ARCH__ >= 800
#define AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#else
#define AMPERE_ASM(...) __trap()
#endif

// Starts to copy 16 bytes into shared memory, or zeros unless `real`.
__device__ inline void copy_async(void* to, const void* from, bool real) {
  AMPERE_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from),
             "r"(real ? 16 : 0) : "memory");
}

__device__ inline void wait_for_copies() {
  AMPERE_ASM("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

__device__ inline void end_group_of_copies() { AMPERE_ASM("cp.async.commit_group;" ::: "memory"); }

template <int LEFT>
__device__ inline void wait_for_groups_of_copies() {
  AMPERE_ASM("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
  __syncthreads();
}

// Two values, rounded to 16 bits.
template <bool BFLOAT>
__device__ inline unsigned pair_of(float low, float high) {
  unsigned bits = 0;
  if constexpr (BFLOAT) {
    AMPERE_ASM("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    AMPERE_ASM("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Of an 8 x 8 matrix of 16-bit values, of which each lane has two.
__device__ inline unsigned transposed(unsigned pair) {
  AMPERE_ASM("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned (&to)[4], const void* row) {
  if constexpr (TRANSPOSED) {
    AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");
  } else {
    AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");
  }
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), on the tensor cores.
template <bool BFLOAT>
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(type)                                                                                   \
  AMPERE_ASM("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                         \
             "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
             : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (BFLOAT) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}
