// Weighted sums along the middle axis of a dense (outer, length, inner) array. Average pooling, resizing and the
// gradients of both are this once down and once across, with different tables.
#include "common.cuh"

// `table` has a row for each output position: the first input position, the number of them, and their weights.
// A thread does V neighbours, and `inner` counts such packs.
template <class T, class Out, int V>
__global__ void resample(Mark mark, const T* x, const Working<T>* table, Out* out, int64 count, int64 inner, int length,
                         int out_length, int pitch) {
  begin(mark);
  using C = Working<T>;
  int64 index = thread_index(), outer = index;
  if (index >= count) return;
  int64 pack = peel(outer, inner);
  table += peel(outer, out_length) * pitch;
  int taps = table[1];
  x += ((outer * length + int(table[0])) * inner + pack) * V;
  C sums[V] = {};
#pragma unroll 4
  for (int tap = 0; tap < taps; ++tap) {
    Pack<T, V> values = load<V>(x + tap * inner * V);
    for (int i = 0; i < V; ++i) sums[i] += table[2 + tap] * C(values[i]);
  }
  Pack<Out, V> result;
  for (int i = 0; i < V; ++i) result[i] = Out(sums[i]);
  store(out + index * V, result);
}
