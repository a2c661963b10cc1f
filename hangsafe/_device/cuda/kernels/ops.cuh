// The arithmetic of each elementwise op, for the ordinary kernel and for generated ones.
#pragma once
#include "common.cuh"

template <class C>
__device__ inline C logistic(C x) {
  return 1 / (1 + exp(-x));
}

template <class C>
__device__ inline C clip(C x, C low, C high) {
  C raised = x < low || low != low ? low : x;
  return raised > high || high != high ? high : raised;
}

template <class C>
__device__ inline C modulo(C a, C b) {
  C rest;
  if constexpr (is_float<C>) {
    rest = fmod(a, b);
  } else {
    rest = b == 0 ? 0 : a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class C>
__device__ inline C floor_quotient(C a, C b) {
  if constexpr (is_float<C>) {
    if (b == 0) return a / b;
    C rest = fmod(a, b);
    return rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  } else {
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

template <class C>
__device__ inline C power(C base, C exponent) {
  if constexpr (is_float<C>) {
    return exponent == 2 ? base * base : exponent == 3 ? base * base * base : pow(base, exponent);
  } else {
    if (exponent < 0 && base != 1 && base != C(-1)) return 0;
    C result = 1;
    for (uint64 bits = exponent < 0 ? exponent & 1 : exponent; bits; bits /= 2, base *= base) {
      if (bits & 1) result *= base;
    }
    return result;
  }
}

template <class C>
__device__ inline C normal_cdf(C x) {
  return erfc(x * C(-0.7071067811865476)) / 2;
}

template <class C>
__device__ inline C gelu_gate(C x) {
  return tanh(C(0.7978845608028654) * (x + C(0.044715) * x * x * x));
}

template <class C>
__device__ inline C gelu_tanh_slope(C x) {
  C gate = gelu_gate(x);
  return (1 + gate + x * (1 - gate * gate) * C(0.7978845608028654) * (1 + C(0.134145) * x * x)) / 2;
}

template <class C>
__device__ inline C mish_slope(C x) {
  C gate = tanh(log1p(exp(x)));
  return gate + x * logistic(x) * (1 - gate * gate);
}

// A product that feeds a sum must not be merged with it: an op gives the same bits whatever it is fused with.
template <class C>
__device__ inline C plus(C a, C b) {
  if constexpr (same<C, float>) {
    return __fadd_rn(a, b);
  } else if constexpr (same<C, double>) {
    return __dadd_rn(a, b);
  } else {
    return C(a + b);
  }
}

template <class C>
__device__ inline C times(C a, C b) {
  if constexpr (same<C, float>) {
    return __fmul_rn(a, b);
  } else if constexpr (same<C, double>) {
    return __dmul_rn(a, b);
  } else {
    return C(a * b);
  }
}

// For 16-bit results. Exact functions would take longer than the memory traffic does, and these are within 1e-6.
__device__ inline float quick_logistic(float x) {
  return quick_reciprocal(1 + quick_exp(-x));
}

// Abramowitz and Stegun's 7.1.26.
__device__ inline float quick_normal_cdf(float x) {
  float t = quick_reciprocal(1 + 0.231641888f * fabs(x));
  float series = t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  float tail = series * quick_exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

__device__ inline float quick_gelu_gate(float x) {
  return quick_logistic(x * (1.595769122f + 0.071354816f * x * x));
}

__device__ inline float quick_gelu_tanh_slope(float x) {
  float gate = quick_gelu_gate(x);
  return gate + x * gate * (1 - gate) * (1.595769122f + 0.214064449f * x * x);
}

#define OP(name, expression)                      \
  struct op_##name {                              \
    template <class C>                            \
    __device__ static auto apply(C a, C b, C c) { \
      return expression;                          \
    }                                             \
  };

// clang-format off
OP(copy, a)
OP(neg, C(-a))
OP(abs, a <= 0 ? C(0 - a) : a)
OP(sign, C((a > 0) - (a < 0)))
OP(reciprocal, 1 / a)
OP(sqrt, sqrt(a))
OP(rsqrt, 1 / sqrt(a))
OP(exp, exp(a))
OP(log, log(a))
OP(log1p, log1p(a))
OP(expm1, expm1(a))
OP(log2, log2(a))
OP(log10, log10(a))
OP(erf, erf(a))
OP(erfc, erfc(a))
OP(erfinv, erfinv(a))
OP(sin, sin(a))
OP(cos, cos(a))
OP(floor, is_float<C> ? C(floor(double(a))) : a)
OP(ceil, is_float<C> ? C(ceil(double(a))) : a)
OP(round, is_float<C> ? C(rint(double(a))) : a)
OP(bitwise_not, (same<C, bool> ? C(!a) : C(~int64(a))))
OP(isnan, a != a)
OP(isinf, a == a && a - a != 0)
OP(isfinite, a - a == 0)
OP(relu, a < 0 ? C(0) : a)
OP(sigmoid, logistic(a))
OP(tanh, tanh(a))
OP(gelu, a * normal_cdf(a))
OP(gelu_tanh, a * (1 + gelu_gate(a)) / 2)
OP(silu, a * logistic(a))
OP(mish, a * tanh(log1p(exp(a))))
OP(hardsigmoid, clip<C>(a + 3, 0, 6) / 6)
OP(hardswish, a * clip<C>(a + 3, 0, 6) / 6)
OP(add, plus(a, b))
OP(sub, plus(a, C(-b)))
OP(mul, times(a, b))
OP(div, a / b)
OP(floor_divide, floor_quotient(a, b))
OP(remainder, modulo(a, b))
OP(pow, power(a, b))
OP(atan2, atan2(a, b))
OP(maximum, a > b || a != a ? a : b)
OP(minimum, a < b || a != a ? a : b)
OP(eq, a == b)
OP(ne, a != b)
OP(lt, a < b)
OP(le, a <= b)
OP(gt, a > b)
OP(ge, a >= b)
OP(bitwise_and, C(int64(a) & int64(b)))
OP(bitwise_or, C(int64(a) | int64(b)))
OP(bitwise_xor, C(int64(a) ^ int64(b)))
OP(leaky_relu, a > 0 ? a : a * b)
OP(elu, a > 0 ? a : b * expm1(a))
OP(relu_backward, b <= 0 ? C(0) : a)
OP(sigmoid_backward, a * b * (1 - b))
OP(tanh_backward, a * (1 - b * b))
OP(gelu_backward, a * (normal_cdf(b) + b * exp(-b * b / 2) * C(0.3989422804014327)))
OP(gelu_tanh_backward, a * gelu_tanh_slope(b))
OP(silu_backward, a * logistic(b) * (1 + b * (1 - logistic(b))))
OP(mish_backward, a * mish_slope(b))
OP(hardsigmoid_backward, b > -3 && b < 3 ? a / 6 : C(0))
OP(hardswish_backward, b <= -3 ? C(0) : b < 3 ? a * (b / 3 + C(0.5)) : a)
OP(where, a != 0 ? b : c)
OP(clamp, clip(a, b, c))
OP(softplus, a * b > c ? a : log1p(exp(a * b)) / b)
OP(leaky_relu_backward, b > 0 ? a : a * c)
OP(elu_backward, b > 0 ? a : a * c * exp(b))
OP(quick_sigmoid, quick_logistic(a))
OP(quick_silu, a * quick_logistic(a))
OP(quick_gelu, a * quick_normal_cdf(a))
OP(quick_gelu_tanh, a * quick_gelu_gate(a))
OP(quick_silu_backward, a * quick_logistic(b) * (1 + b * (1 - quick_logistic(b))))
OP(quick_gelu_backward, a * (quick_normal_cdf(b) + b * quick_exp(-0.5f * b * b) * 0.398942280f))
OP(quick_gelu_tanh_backward, a * quick_gelu_tanh_slope(b))
// clang-format on
