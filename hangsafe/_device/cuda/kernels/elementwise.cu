// Elementwise ops on broadcast, strided operands.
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
    return exponent == 2 ? base * base : pow(base, exponent);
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

#define OP(name, expression)                        \
  struct op_##name {                                \
    template <class C>                              \
    __device__ static auto apply(C a, C b, C c) {   \
      return expression;                            \
    }                                               \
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
OP(add, C(a + b))
OP(sub, C(a - b))
OP(mul, C(a * b))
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
// clang-format on

// The type of an operand that is a number among the parameters, or is not there.
struct Constant {};

struct Constants {
  union {
    double real;
    int64 integer;
  } of[3];
};

// Innermost axis first. The rows of `strides` are the three operands', then the result's.
template <int RANK>
struct Layout {
  int64 sizes[RANK];
  int64 strides[4][RANK];
};

template <class C, int V, class T>
__device__ inline Pack<C, V> fetch(const T* from, int64 offset, bool moves, const Constants& constants, int which) {
  Pack<C, V> values;
  if constexpr (same<T, Constant>) {
    for (int i = 0; i < V; ++i) values[i] = is_float<C> ? C(constants.of[which].real) : C(constants.of[which].integer);
  } else if (moves) {
    Pack<T, V> stored = load<V>(from + offset);
    for (int i = 0; i < V; ++i) values[i] = convert<C>(stored[i]);
  } else {
    C value = convert<C>(from[offset]);
    for (int i = 0; i < V; ++i) values[i] = value;
  }
  return values;
}

// A thread does V neighbours along the innermost axis; `layout` counts that axis in such packs.
template <class Op, class C, int V, int RANK, class A, class B, class D, class Out>
__global__ void elementwise(Mark mark, const A* a, const B* b, const D* d, Out* out, int64 count, Layout<RANK> layout,
                            Constants constants) {
  begin(mark);
  int64 index = thread_index();
  if (index >= count) return;
  int64 offsets[4] = {};
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    int64 coordinate = axis == RANK - 1 ? index : peel(index, layout.sizes[axis]);
    for (int which = 0; which < 4; ++which) offsets[which] += coordinate * layout.strides[which][axis];
  }
  Pack<C, V> first = fetch<C, V>(a, offsets[0], V > 1 && layout.strides[0][0], constants, 0);
  Pack<C, V> second = fetch<C, V>(b, offsets[1], V > 1 && layout.strides[1][0], constants, 1);
  Pack<C, V> third = fetch<C, V>(d, offsets[2], V > 1 && layout.strides[2][0], constants, 2);
  Pack<Out, V> result;
#pragma unroll
  for (int i = 0; i < V; ++i) result[i] = convert<Out>(Op::apply(first[i], second[i], third[i]));
  store(out + offsets[3], result);
}
