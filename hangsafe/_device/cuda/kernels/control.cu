// Small kernels that move no tensor data.
#include "common.cuh"

template <int N>
struct Words {
  uint64 item[N];
};

// Values travel as parameters, so the host needs no buffer that outlives the launch.
template <int N>
__global__ void set_words(Mark mark, uint64* out, int count, Words<N> words) {
  begin(mark);
  if (threadIdx.x < count) out[threadIdx.x] = words.item[threadIdx.x];
}

// Lets the host queue the work to be timed, so that the time is the GPU's and not the launches'.
template <int MICROSECONDS>
__global__ void delay(Mark mark) {
  begin(mark);
  uint64 end = nanoseconds() + MICROSECONDS * 1000ull;
  while (nanoseconds() < end) {
  }
}
