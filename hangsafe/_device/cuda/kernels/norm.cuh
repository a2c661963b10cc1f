// Batch norm's arithmetic for V neighbouring channels. `statistics` has rows of mean, 1 / std, weight / std and bias.
#pragma once
#include "common.cuh"

template <class C, int V>
struct Normalizer {
  Pack<C, V> mean, scale, bias;

  __device__ void fetch(const C* statistics, int channel, int channels) {
    mean = load<V>(statistics + channel);
    scale = load<V>(statistics + 2 * channels + channel);
    bias = load<V>(statistics + 3 * channels + channel);
  }

  __device__ C operator()(int i, C x) const { return (x - mean[i]) * scale[i] + bias[i]; }
};

template <class C, int V>
struct InputGradient {
  Pack<C, V> mean, scale, slope, level;

  // `share` is 1 / count for the batch's own statistics, and 0 for running ones, which do not depend on the input.
  __device__ void fetch(const C* statistics, const C* weight_grad, const C* bias_grad, int channel, int channels,
                        C share) {
    mean = load<V>(statistics + channel);
    slope = load<V>(statistics + channels + channel);
    scale = load<V>(statistics + 2 * channels + channel);
    level = load<V>(bias_grad + channel);
    Pack<C, V> along = load<V>(weight_grad + channel);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      slope[i] = share == 0 ? 0 : slope[i] * along[i] * share;
      level[i] = share == 0 ? 0 : level[i] * share;
    }
  }

  __device__ C operator()(int i, C grad, C x) const {
    C across = slope[i] == 0 ? 0 : (x - mean[i]) * slope[i];  // an infinite x times 0 would be NaN
    return (grad - level[i] - across) * scale[i];
  }
};
