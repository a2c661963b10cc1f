// Cross-entropy on (rows, classes) logits.
#include "common.cuh"

// LANES neighbouring threads share a row. `log_sums` and `totals` are for the backward pass: the divisor of the
// reduced loss, and the sum of the class weights. `losses` asks for each row's loss, and `reduced` for their sum or
// mean.
template <class T, int LANES>
__global__ void cross_entropy(Mark mark, const T* logits, const int64* target, const Working<T>* weight,
                              Working<T>* log_sums, Working<T>* totals, Working<T>* losses, Working<T>* reduced,
                              double* scratch, uint64* fault, int64 rows, int classes, int64 ignored, double smoothing,
                              int mean) {
  begin(mark);
  using C = Working<T>;
  int lane = threadIdx.x % LANES;
  double loss_sum = 0, weight_sum = 0;
  // Whole blocks stay in the loop together, because the shuffles need every thread of a warp.
  for (int64 start = int64(blockIdx.x) * (blockDim.x / LANES); start < rows; start += gridDim.x * blockDim.x / LANES) {
    int64 row = start + threadIdx.x / LANES;
    const T* values = logits + min(row, rows - 1) * classes;
    C top = values[0];
    for (int c = lane; c < classes; c += LANES) top = max(top, C(values[c]));
    for (int step = LANES / 2; step; step /= 2) top = max(top, __shfl_xor_sync(~0u, top, step));
    C sum = 0, spread = 0, all_weights = 0;
    for (int c = lane; c < classes; c += LANES) {
      C below = C(values[c]) - top, class_weight = weight ? weight[c] : 1;
      sum += exp(below);
      spread -= class_weight * below;
      all_weights += class_weight;
    }
    for (int step = LANES / 2; step; step /= 2) {
      sum += __shfl_xor_sync(~0u, sum, step);
      spread += __shfl_xor_sync(~0u, spread, step);
      all_weights += __shfl_xor_sync(~0u, all_weights, step);
    }
    if (lane != 0 || row >= rows) continue;
    C log_sum = log(sum), loss = 0;
    int64 label = target[row];
    if (label != ignored && (label < 0 || label >= classes)) {
      report_bad_index(fault, mark, label);
    } else if (label != ignored) {
      C label_weight = weight ? weight[label] : 1;
      loss = C(1 - smoothing) * label_weight * (top - C(values[label]) + log_sum);
      if (smoothing > 0) loss += C(smoothing) / classes * (spread + all_weights * log_sum);
      weight_sum += label_weight;
    }
    loss_sum += loss;
    store(log_sums + 2 * row, Pack<C, 2>{{top, log_sum}});
    if (losses) losses[row] = loss;
    if (row == 0) totals[1] = all_weights;
  }
  loss_sum = block_sum(loss_sum);
  weight_sum = block_sum(weight_sum);
  if (threadIdx.x == 0) {
    atomicAdd(scratch + 1, loss_sum);
    atomicAdd(scratch + 2, weight_sum);
  }
  if (!is_last_block(scratch, gridDim.x) || threadIdx.x != 0) return;
  Pack<double, 2> sums = take_totals(scratch + 1, 1);
  totals[0] = mean ? sums[1] : 1;
  if (reduced) *reduced = mean ? sums[0] / sums[1] : sums[0];
}

// A thread does V neighbours, which may lie in several rows. `grad_step` is 1 for a gradient per row, and 0 for a
// reduced loss.
template <class T, int V>
__global__ void cross_entropy_backward(Mark mark, const Working<T>* grad, const T* logits, const int64* target,
                                       const Working<T>* weight, const Working<T>* log_sums, const Working<T>* totals,
                                       T* out, int64 count, int classes, int64 ignored, double smoothing,
                                       int grad_step) {
  begin(mark);
  using C = Working<T>;
  int64 index = thread_index() * V, row = index;
  if (index >= count) return;
  int c = peel(row, classes), label;
  C on_label, on_all, all_weights = totals[1], share = 1 / totals[0];
  Pack<C, 2> log_sum;
  Pack<T, V> values = load<V>(logits + index);
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if (i == 0 || c == 0) {
      int64 given = target[row];
      label = given != ignored && given >= 0 && given < classes ? given : -1;
      log_sum = load<2>(log_sums + 2 * row);
      C upstream = grad[row * grad_step] * share;
      on_label = C(1 - smoothing) * (weight && label >= 0 ? weight[label] : 1) * upstream;
      on_all = C(smoothing) / classes * upstream;
    }
    C probability = exp(C(values[i]) - log_sum[0] - log_sum[1]);
    C slope = on_label * (probability - (c == label)) + on_all * (all_weights * probability - (weight ? weight[c] : 1));
    values[i] = T(label < 0 ? C(0) : slope);
    if (++c == classes) c = 0, ++row;
  }
  store(out + index, values);
}
