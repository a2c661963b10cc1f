// Elementwise ops on broadcast, strided operands.
#include "ops.cuh"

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
