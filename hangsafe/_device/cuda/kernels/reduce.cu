// Sums, extremes and their positions along the middle axis of a dense (outer, length, inner) array.
#include "common.cuh"

constexpr int THREADS = 256;
enum Reduction { reduce_sum, reduce_max, reduce_min, reduce_argmax, reduce_argmin };

// `at` is negative until the first element has been seen.
template <Reduction OP, class C>
__device__ inline void merge(C& best, int64& at, C value, int64 position) {
  if (position < 0) return;
  if constexpr (OP == reduce_sum) {
    best += value;
    at = 0;
  } else {
    bool better = OP == reduce_max || OP == reduce_argmax ? value > best : value < best;
    bool tied = value == best || (value != value && best != best);
    if (at < 0 || (tied ? position < at : better || value != value)) {
      best = value;
      at = position;
    }
  }
}

// `lanes` threads share an output. blockIdx.y takes a slice of the axis, and writes a row of `out` of its own.
template <Reduction OP, class C, class T, class Out>
__global__ void reduce(Mark mark, const T* x, Out* out, int64 outputs, int64 length, int64 inner, int lanes,
                       double scale) {
  begin(mark);
  __shared__ C values[THREADS];
  __shared__ int64 positions[THREADS];
  // Neighbouring threads read neighbouring memory: along the axis if it is innermost, else across outputs.
  int columns = THREADS / lanes;
  int lane = inner == 1 ? threadIdx.x % lanes : threadIdx.x / columns;
  int column = inner == 1 ? threadIdx.x / lanes : threadIdx.x % columns;
  int64 output = int64(blockIdx.x) * columns + column;

  C best = 0;
  int64 at = -1;
  if (output < outputs) {
    int64 outer = output;
    int64 offset = peel(outer, inner);
    const T* from = x + outer * length * inner + offset;
#pragma unroll 4
    for (int64 i = blockIdx.y * lanes + lane; i < length; i += gridDim.y * lanes) {
      merge<OP>(best, at, convert<C>(from[i * inner]), i);
    }
  }
  for (int step = lanes / 2; step; step /= 2) {
    if (lane >= step && lane < 2 * step) {
      values[lane * columns + column] = best;
      positions[lane * columns + column] = at;
    }
    __syncthreads();
    int other = (lane + step) * columns + column;
    if (lane < step) merge<OP>(best, at, values[other], positions[other]);
  }
  if (lane != 0 || output >= outputs) return;
  if constexpr (OP == reduce_sum && is_float<C>) best *= C(scale);
  out[blockIdx.y * outputs + output] = OP >= reduce_argmax ? convert<Out>(at) : convert<Out>(best);
}
