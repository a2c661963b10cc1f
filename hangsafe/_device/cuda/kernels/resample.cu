// Weighted sums over the rows and columns of a channels-last image. Average pooling, resizing and the gradients of both
// are this, with different tables.
#include "common.cuh"

// `packs` of V channels make a pixel, and the input's pixels are `step` elements apart.
struct Sizes {
  int64 count, packs, step, height, width, out_height, out_width, down_pitch, across_pitch;
};

// A table has a row for each output position: the first input position, the number of them, and their weights. With
// none, the axis stays as it is.
template <class C>
struct Taps {
  const C* row;
  int first, count;

  __device__ Taps(const C* table, int at, int pitch)
      : row(table ? table + int64(at) * pitch : nullptr), first(row ? int(row[0]) : at), count(row ? int(row[1]) : 1) {}

  __device__ C weight(int tap) const { return row ? row[2 + tap] : 1; }
};

template <class T, class Out, int V>
__global__ void resample(Mark mark, const T* x, const Working<T>* down, const Working<T>* across, Out* out,
                         Sizes sizes) {
  begin(mark);
  using C = Working<T>;
  int64 index = thread_index(), image = index;
  if (index >= sizes.count) return;
  int64 pack = peel(image, sizes.packs);
  Taps<C> columns(across, peel(image, sizes.out_width), sizes.across_pitch);
  Taps<C> rows(down, peel(image, sizes.out_height), sizes.down_pitch);
  x += ((image * sizes.height + rows.first) * sizes.width + columns.first) * sizes.step + pack * V;
  C sums[V] = {};
  // One loop, so that several loads are in flight whichever axis has the taps.
#pragma unroll 4
  for (int left = rows.count * columns.count, row = 0, column = 0; left > 0; --left) {
    Pack<T, V> values = load<V>(x + (row * sizes.width + column) * sizes.step);
    C weight = rows.weight(row) * columns.weight(column);
    for (int i = 0; i < V; ++i) sums[i] += weight * C(values[i]);
    if (++column == columns.count) column = 0, ++row;
  }
  Pack<Out, V> result;
  for (int i = 0; i < V; ++i) result[i] = Out(sums[i]);
  store(out + index * V, result);
}
