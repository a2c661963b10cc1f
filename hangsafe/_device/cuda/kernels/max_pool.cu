// Max pooling on channels-last images. blockIdx.x is a row of the result, and a thread does V channels of a pixel.
// A KERNEL and STRIDE that are not 0 stand for square, undilated windows, whose loops can then be unrolled.
#include "norm.cuh"

// The windows along one axis. With no kernel they adapt to the output's size.
struct Axis {
  int input, output, kernel, stride, padding, dilation;

  template <int KERNEL, int STRIDE>
  __device__ Axis fixed() const {
    return KERNEL ? Axis{input, output, KERNEL, STRIDE, padding, 1} : *this;
  }

  __device__ int start(int at) const { return kernel ? at * stride - padding : int64(at) * input / output; }
  __device__ int taps(int at) const { return kernel ? kernel : (int64(at + 1) * input - 1) / output + 1 - start(at); }

  // The last window that may cover an input position, and how many may.
  __device__ int last_over(int at) const {
    return kernel ? unsigned(at + padding) / stride : (int64(at + 1) * output - 1) / input;
  }
  __device__ int most_over() const { return kernel ? (kernel - 1) * dilation / stride + 1 : output / input + 2; }

  // An input position's number within a window, or -1.
  __device__ int tap_in(int window, int at) const {
    if (window < 0 || window >= output) return -1;
    int offset = at - start(window);
    return offset % dilation == 0 && offset / dilation < taps(window) ? offset / dilation : -1;
  }
};

struct alignas(8) Windows {
  Axis down, across;
};

// `where` gets the winner's number within its window, which usually fits a byte. With NORM, the winner is the value
// that a batch norm with these `statistics` makes largest.
template <class T, int V, class Tap, int KERNEL, int STRIDE, bool NORM>
__global__ void max_pool(Mark mark, const T* x, const Working<T>* statistics, T* out, Tap* where, int channels,
                         Windows windows) {
  begin(mark);
  using C = Working<T>;
  const Axis down = windows.down.fixed<KERNEL, STRIDE>(), across = windows.across.fixed<KERNEL, STRIDE>();
  int row = blockIdx.x % down.output, top = down.start(row), height = down.taps(row);
  x += int64(blockIdx.x / down.output) * down.input * across.input * channels;
  for (int place = (blockIdx.y * blockDim.x + threadIdx.x) * V; place < across.output * channels;
       place += gridDim.y * blockDim.x * V) {
    int column = unsigned(place) / channels, channel = place - column * channels;
    int left = across.start(column), width = across.taps(column);
    // Starting from the first pixel inside the image leaves a right answer when all are minus infinity.
    int first = (max(-top, 0) + down.dilation - 1) / down.dilation * width +
                (max(-left, 0) + across.dilation - 1) / across.dilation;
    Pack<C, V> sign;
    if (NORM) sign = load<V>(statistics + 2 * channels + channel);
    C best[V];
    int winner[V];
    for (int i = 0; i < V; ++i) {
      sign[i] = NORM ? (sign[i] > 0) - (sign[i] < 0) : 1;
      best[i] = -__uint_as_float(0x7f800000);
      winner[i] = first;
    }
#pragma unroll
    for (int tap = 0; tap < height * width; ++tap) {
      int y = top + tap / width * down.dilation, z = left + tap % width * across.dilation;
      bool inside = y >= 0 && y < down.input && z >= 0 && z < across.input;
      Pack<T, V> values = load<V>(inside ? x + (int64(y) * across.input + z) * channels + channel : x);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        C value = C(values[i]) * sign[i];
        if (inside && (value > best[i] || value != value)) {
          best[i] = value;
          winner[i] = tap;
        }
      }
    }
    Pack<T, V> result;
    Pack<Tap, V> taps;
    for (int i = 0; i < V; ++i) {
      result[i] = T(best[i] * sign[i]);
      taps[i] = winner[i];
      if (sign[i] != 0) continue;
      int y = top + winner[i] / width * down.dilation, z = left + winner[i] % width * across.dilation;
      result[i] = x[(int64(y) * across.input + z) * channels + channel + i];
    }
    int64 at = int64(blockIdx.x) * across.output * channels + place;
    store(out + at, result);
    store(where + at, taps);
  }
}

// Each input pixel collects from the windows that it won, so there are no atomics and the result is repeatable.
// With NORM, it then goes back through the batch norm of `x`.
template <class T, int V, class Tap, int KERNEL, int STRIDE, bool NORM>
__global__ void max_pool_backward(Mark mark, const T* grad, const Tap* where, const T* x, const Working<T>* statistics,
                                  const Working<T>* weight_grad, const Working<T>* bias_grad, double share, T* out,
                                  int channels, Windows windows) {
  begin(mark);
  InputGradient<Working<T>, V> gradient;
  int fetched = -1;  // a thread usually keeps its channels from pixel to pixel
  const Axis down = windows.down.fixed<KERNEL, STRIDE>(), across = windows.across.fixed<KERNEL, STRIDE>();
  int y = blockIdx.x % down.input;
  int64 image = int64(blockIdx.x / down.input) * down.output * across.output * channels;
  for (int place = (blockIdx.y * blockDim.x + threadIdx.x) * V; place < across.input * channels;
       place += gridDim.y * blockDim.x * V) {
    int z = unsigned(place) / channels, channel = place - z * channels;
    int64 own = int64(blockIdx.x) * across.input * channels + place;
    Pack<T, V> result;
    if (NORM) {
      result = load<V>(x + own);
      if (channel != fetched) gradient.fetch(statistics, weight_grad, bias_grad, fetched = channel, channels, share);
    }
    Working<T> sums[V] = {};
#pragma unroll
    for (int up = 0; up < down.most_over(); ++up) {
      int row = down.last_over(y) - up, r = down.tap_in(row, y);
      if (r < 0) continue;
#pragma unroll
      for (int back = 0; back < across.most_over(); ++back) {
        int column = across.last_over(z) - back, s = across.tap_in(column, z);
        int64 at = s < 0 ? 0 : image + (int64(row) * across.output + column) * channels + channel;
        Pack<Tap, V> taps = load<V>(where + at);
        Pack<T, V> grads = load<V>(grad + at);
        int tap = s < 0 ? -1 : r * across.taps(column) + s;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          if (taps[i] == tap) sums[i] += Working<T>(grads[i]);
        }
      }
    }
    for (int i = 0; i < V; ++i) result[i] = T(NORM ? gradient(i, sums[i], result[i]) : sums[i]);
    store(out + own, result);
  }
}
