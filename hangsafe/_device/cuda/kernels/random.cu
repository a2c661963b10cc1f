// Dropout and random numbers from Philox 4x32-10 (Salmon et al., 2011), which needs no state on the device:
// the bits are a function of the seed, the number of the draw and the position.
#include "common.cuh"

// Inside a graph `base` holds the seed and the number of the replay's first draw, and `draw` counts on from that.
__device__ inline Pack<unsigned, 4> philox(const uint64* base, uint64 seed, uint64 draw, uint64 position) {
  if (base) {
    seed = base[0];
    draw += base[1];
  }
  unsigned a = position, b = position >> 32, c = draw, d = draw >> 32, low = seed, high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    uint64 first = uint64(a) * 0xD2511F53u, second = uint64(c) * 0xCD9E8D57u;
    a = unsigned(second >> 32) ^ b ^ low;
    b = second;
    c = unsigned(first >> 32) ^ d ^ high;
    d = first;
    low += 0x9E3779B9u;
    high += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// Each element gets 16 random bits, and is dropped if they are below `threshold`. The backward pass runs this again
// on the gradient, which is cheaper than storing and loading a mask.
template <class T>
__global__ void dropout(Mark mark, const T* x, T* out, const uint64* base, uint64 seed, uint64 draw, int64 count,
                        int threshold, double scale) {
  begin(mark);
  constexpr int V = 8;
  int64 first = thread_index() * V;
  if (first >= count) return;
  bool whole = first + V <= count;
  Pack<T, V> values = {};
  if (whole) {
    values = load<V>(x + first);
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (first + i < count) values[i] = x[first + i];
    }
  }
  Pack<unsigned, 4> bits = philox(base, seed, draw, first / V);
#pragma unroll
  for (int i = 0; i < V; ++i) {
    bool kept = int(bits[i / 2] >> (i % 2 * 16) & 0xffff) >= threshold;
    values[i] = T(Working<T>(values[i]) * (kept ? Working<T>(scale) : 0));
  }
  if (whole) return store(out + first, values);
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if (first + i < count) out[first + i] = values[i];
  }
}

// A uniform value has only as many bits as T can hold, so that it never rounds up to 1.
template <class T, bool NORMAL>
__global__ void draw_random(Mark mark, T* out, const uint64* base, uint64 seed, uint64 draw, int64 count) {
  begin(mark);
  using C = Working<T>;
  int64 index = thread_index();
  if (index >= count) return;
  Pack<unsigned, 4> bits = philox(base, seed, draw, index);
  constexpr int DIGITS = same<T, double> ? 53 : NORMAL || same<T, float> ? 24 : same<T, float16> ? 11 : 8;
  C first = C((uint64(bits[0]) << 32 | bits[1]) >> (64 - DIGITS)) / C(1ull << DIGITS);
  C second = C((uint64(bits[2]) << 32 | bits[3]) >> (64 - DIGITS)) / C(1ull << DIGITS);
  out[index] = T(NORMAL ? sqrt(-2 * log(1 - first)) * cos(C(6.283185307179586) * second) : first);
}
