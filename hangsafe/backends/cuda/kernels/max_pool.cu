// Max pooling on channels-last images. A thread does V channels of one pixel.
#include "common.cuh"

// The windows along one axis. With no kernel they adapt to the output's size.
struct Axis {
  int input, output, kernel, stride, padding, dilation;

  __device__ int start(int at) const { return kernel ? at * stride - padding : int64(at) * input / output; }
  __device__ int taps(int at) const { return kernel ? kernel : (int64(at + 1) * input - 1) / output + 1 - start(at); }

  // The first and last window that may cover an input position.
  __device__ int first_over(int at) const {
    if (!kernel) return int64(at) * output / input;
    int reach = at + padding - (kernel - 1) * dilation;
    return reach <= 0 ? 0 : (reach + stride - 1) / stride;
  }
  __device__ int last_over(int at) const {
    return min(output - 1, kernel ? (at + padding) / stride : int((int64(at + 1) * output - 1) / input));
  }
};

struct alignas(8) Windows {
  Axis down, across;
};

// `where` gets the winner's number within its window, which usually fits a byte.
template <class T, int V, class Tap>
__global__ void max_pool(Mark mark, const T* x, T* out, Tap* where, int64 count, int channels, Windows windows) {
  begin(mark);
  using C = Working<T>;
  const Axis &down = windows.down, &across = windows.across;
  int64 index = thread_index(), image = index;
  if (index >= count) return;
  int channel = peel(image, channels / V) * V, column = peel(image, across.output), row = peel(image, down.output);
  int top = down.start(row), left = across.start(column), height = down.taps(row), width = across.taps(column);
  x += image * down.input * across.input * channels + channel;

  C best[V];
  int winner[V];
  for (int i = 0; i < V; ++i) {
    best[i] = -__uint_as_float(0x7f800000);
    winner[i] = -1;
  }
  for (int r = 0; r < height; ++r) {
    int y = top + r * down.dilation;
    if (y < 0 || y >= down.input) continue;
#pragma unroll 3
    for (int s = 0; s < width; ++s) {
      int z = left + s * across.dilation;
      if (z < 0 || z >= across.input) continue;
      Pack<T, V> values = load<V>(x + (int64(y) * across.input + z) * channels);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        C value = values[i];
        if (value > best[i] || value != value || winner[i] < 0) {
          best[i] = value;
          winner[i] = r * width + s;
        }
      }
    }
  }
  Pack<T, V> result;
  Pack<Tap, V> taps;
  for (int i = 0; i < V; ++i) {
    result[i] = T(best[i]);
    taps[i] = winner[i];
  }
  store(out + index * V, result);
  store(where + index * V, taps);
}

// Each input pixel collects from the windows that it won, so there are no atomics and the result is repeatable.
template <class T, int V, class Tap>
__global__ void max_pool_backward(Mark mark, const T* grad, const Tap* where, T* out, int64 count, int channels,
                                  Windows windows) {
  begin(mark);
  const Axis &down = windows.down, &across = windows.across;
  int64 index = thread_index(), image = index;
  if (index >= count) return;
  int channel = peel(image, channels / V) * V, z = peel(image, across.input), y = peel(image, down.input);
  int first_column = across.first_over(z), last_column = across.last_over(z), last_row = down.last_over(y);

  Working<T> sums[V] = {};
  for (int row = down.first_over(y); row <= last_row; ++row) {
    int r = y - down.start(row);
    if (down.dilation > 1) {
      if (r % down.dilation) continue;
      r /= down.dilation;
    }
    for (int column = first_column; column <= last_column; ++column) {
      int s = z - across.start(column);
      if (across.dilation > 1) {
        if (s % across.dilation) continue;
        s /= across.dilation;
      }
      int64 at = ((image * down.output + row) * across.output + column) * channels + channel;
      Pack<Tap, V> taps = load<V>(where + at);
      Pack<T, V> grads = load<V>(grad + at);
      int tap = r * across.taps(column) + s;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (taps[i] == tap) sums[i] += Working<T>(grads[i]);
      }
    }
  }
  Pack<T, V> result;
  for (int i = 0; i < V; ++i) result[i] = T(sums[i]);
  store(out + index * V, result);
}
