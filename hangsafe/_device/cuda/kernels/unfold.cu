// Gathers the neighbours of a pixel into its channels, so that an image of few channels fills the tensor cores.
#include "common.cuh"

// Across, everything counts elements, not pixels.
struct alignas(8) Unfolding {
  int height, width, out_height, out_width, stride[2], padding[2];
};

// An output pixel is RUN neighbouring elements from each of ROWS rows, then zeros up to DEPTH. A block does one row.
template <class T, int ROWS, int RUN, int DEPTH>
__global__ void unfold(Mark mark, const T* x, T* out, Unfolding u) {
  begin(mark);
  constexpr int V = 8, PIECES = DEPTH / V;
  int image = blockIdx.x / u.out_height, top = blockIdx.x % u.out_height * u.stride[0] - u.padding[0];
  x += int64(image) * u.height * u.width;
  out += int64(blockIdx.x) * u.out_width * DEPTH;
  // The block's size is a multiple of PIECES, so a thread keeps the same places within each pixel.
  int offsets[V], columns[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    int place = threadIdx.x % PIECES * V + i, row = top + place / RUN;
    bool real = place < ROWS * RUN && row >= 0 && row < u.height;
    columns[i] = real ? place % RUN - u.padding[1] : u.width;
    offsets[i] = row * u.width + columns[i];
  }
#pragma unroll 4
  for (int piece = threadIdx.x; piece < u.out_width * PIECES; piece += blockDim.x) {
    int left = piece / PIECES * u.stride[1];
    Pack<T, V> values = {};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (unsigned(columns[i] + left) < u.width) values[i] = x[offsets[i] + left];
    }
    store(out + piece * V, values);
  }
}
