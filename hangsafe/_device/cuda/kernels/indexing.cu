// Reading and adding at indices along one axis.
#include "common.cuh"

// Innermost axis first. The indexed axis has a stride of zero in `table`, and is reached through `step`.
template <int RANK>
struct Indexing {
  int64 sizes[RANK], table[RANK], index[RANK];
  int64 length, step;
};

// The table's offset for one element of the index, or -1 after reporting a bad one.
template <int RANK>
__device__ inline int64 locate(int64 element, const int64* index, const Indexing<RANK>& where, const Mark& mark,
                               uint64* fault) {
  int64 offset = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    int64 coordinate = peel(element, where.sizes[axis]);
    offset += coordinate * where.table[axis];
    index += coordinate * where.index[axis];
  }
  int64 position = *index;
  if (position < -where.length || position >= where.length) {
    report_bad_index(fault, mark, position);
    return -1;
  }
  return offset + (position < 0 ? position + where.length : position) * where.step;
}

template <class T, int RANK>
__global__ void gather(Mark mark, const T* table, const int64* index, T* out, uint64* fault, int64 count,
                       Indexing<RANK> where) {
  begin(mark);
  int64 element = thread_index();
  if (element >= count) return;
  int64 offset = locate(element, index, where, mark, fault);
  out[element] = offset < 0 ? T(0) : table[offset];
}

template <class T, class Total, int RANK>
__global__ void scatter_add(Mark mark, const T* values, const int64* index, Total* table, uint64* fault, int64 count,
                            Indexing<RANK> where) {
  begin(mark);
  int64 element = thread_index();
  if (element >= count) return;
  int64 offset = locate(element, index, where, mark, fault);
  if (offset >= 0) atomicAdd(table + offset, convert<Total>(values[element]));
}

// `last` starts at -1. A place out of range has been reported by the lookup that gave it.
template <class T>
__global__ void last_mentions(Mark mark, const T* places, T* last, int64 count, int64 size) {
  begin(mark);
  int64 element = thread_index();
  if (element < count && uint64(places[element]) < size) atomicMax(last + places[element], element);
}

template <class T>
__global__ void count_up(Mark mark, T* out, int64 count) {
  begin(mark);
  if (thread_index() < count) out[thread_index()] = thread_index();
}
