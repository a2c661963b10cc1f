// A plain convolution and its gradients on channels-last data, for what cuDNN cannot do. A thread does one result.
#include "common.cuh"

struct alignas(8) Geometry {
  int images, channels, height, width, filters, out_height, out_width, rows, columns;
  int stride[2], padding[2], dilation[2], groups;
};

enum Result { result_output, result_image, result_filter };

// The launcher orders all three arrays, so `image`, `filter` and `output` come as plain addresses.
template <class T, Result RESULT>
__global__ void direct_conv(Mark mark, T* image, T* filter, T* output, int64 count, Geometry g) {
  begin(mark);
  using C = Working<T>;
  int64 index = thread_index(), rest = index;
  if (index >= count) return;
  int depth = g.channels / g.groups, per_group = g.filters / g.groups;
  auto image_at = [&](int64 n, int y, int x, int c) {
    return C(image[((n * g.height + y) * g.width + x) * g.channels + c]);
  };
  auto filter_at = [&](int64 k, int r, int s, int c) {
    return C(filter[((k * g.rows + r) * g.columns + s) * depth + c]);
  };
  auto output_at = [&](int64 n, int p, int q, int k) {
    return C(output[((n * g.out_height + p) * g.out_width + q) * g.filters + k]);
  };
  auto source = [&](int side, int position, int tap) {
    return position * g.stride[side] - g.padding[side] + tap * g.dilation[side];
  };
  auto inside = [&](int y, int x) { return y >= 0 && y < g.height && x >= 0 && x < g.width; };

  C sum = 0;
  if constexpr (RESULT == result_output) {
    int k = peel(rest, g.filters), q = peel(rest, g.out_width), p = peel(rest, g.out_height);
    for (int tap = 0; tap < g.rows * g.columns; ++tap) {
      int r = tap / g.columns, s = tap % g.columns, y = source(0, p, r), x = source(1, q, s);
      if (!inside(y, x)) continue;
      for (int c = 0; c < depth; ++c) sum += image_at(rest, y, x, k / per_group * depth + c) * filter_at(k, r, s, c);
    }
    output[index] = T(sum);
  } else if constexpr (RESULT == result_image) {
    int c = peel(rest, g.channels), x = peel(rest, g.width), y = peel(rest, g.height);
    for (int tap = 0; tap < g.rows * g.columns; ++tap) {
      int r = tap / g.columns, s = tap % g.columns, down = y - source(0, 0, r), across = x - source(1, 0, s);
      int p = down / g.stride[0], q = across / g.stride[1];
      if (down < 0 || across < 0 || down % g.stride[0] || across % g.stride[1]) continue;
      if (p >= g.out_height || q >= g.out_width) continue;
      for (int k = c / depth * per_group; k < (c / depth + 1) * per_group; ++k) {
        sum += output_at(rest, p, q, k) * filter_at(k, r, s, c % depth);
      }
    }
    image[index] = T(sum);
  } else {
    int c = peel(rest, depth), s = peel(rest, g.columns), r = peel(rest, g.rows), k = rest;
    for (int64 pixel = 0; pixel < int64(g.images) * g.out_height * g.out_width; ++pixel) {
      int64 n = pixel;
      int q = peel(n, g.out_width), p = peel(n, g.out_height), y = source(0, p, r), x = source(1, q, s);
      if (inside(y, x)) sum += output_at(n, p, q, k) * image_at(n, y, x, k / per_group * depth + c);
    }
    filter[index] = T(sum);
  }
}
