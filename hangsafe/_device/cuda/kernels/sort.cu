// A stable merge sort of rows, in which each element finds its own place, so threads need nothing from each other.
#include "common.cuh"

// NaN is larger than any number.
template <class C>
__device__ inline bool precedes(C a, C b, bool descending) {
  C low = descending ? b : a, high = descending ? a : b;
  return low < high || (high != high && low == low);
}

// Makes sorted runs of `width`: from unsorted keys if there is no `order` yet, else from pairs of half as long.
// Only the first `wanted` elements of any run can end up among a row's first `wanted`, so the rest are dropped.
template <class T>
__global__ void sort_runs(Mark mark, const T* keys, const int64* order, T* new_keys, int64* new_order, int64 count,
                          int64 length, int64 width, int64 wanted, int descending) {
  begin(mark);
  using C = Working<T>;
  int64 element = thread_index(), row = element;
  if (element >= count) return;
  int64 position = peel(row, length), start = position & -width, half = width / 2;
  const T* line = keys + row * length;
  int64 rank = order ? position & (half - 1) : 0;
  if (rank >= wanted) return;
  C key = C(line[position]);
  auto comes_first = [&](int64 other) {
    return other < position ? !precedes(key, C(line[other]), descending) : precedes(C(line[other]), key, descending);
  };
  if (order) {
    int64 sibling = (position & -half) ^ half, low = sibling, high = min(sibling + min(half, wanted), length);
    while (low < high) {
      int64 middle = (low + high) / 2;
      if (comes_first(middle)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    rank += low - sibling;
  } else {
    for (int64 other = start; other < min(start + width, length); ++other) rank += comes_first(other);
  }
  if (rank >= wanted) return;
  new_keys[row * length + start + rank] = line[position];
  new_order[row * length + start + rank] = order ? order[element] : position;
}
