// Cross-entropy on dense (rows, classes) logits.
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
  loss_sum = take_total(scratch + 1);
  weight_sum = take_total(scratch + 2);
  totals[0] = mean ? weight_sum : 1;
  if (reduced) *reduced = mean ? loss_sum / weight_sum : loss_sum;
}

// `grad_step` is 1 for a gradient per row, and 0 for a reduced loss.
template <class T>
__global__ void cross_entropy_backward(Mark mark, const Working<T>* grad, const T* logits, const int64* target,
                                       const Working<T>* weight, const Working<T>* log_sums, const Working<T>* totals,
                                       T* out, int64 count, int classes, int64 ignored, double smoothing,
                                       int grad_step) {
  begin(mark);
  using C = Working<T>;
  int64 index = thread_index(), row = index;
  if (index >= count) return;
  int c = peel(row, classes);
  int64 label = target[row];
  C slope = 0;
  if (label != ignored && label >= 0 && label < classes) {
    Pack<C, 2> log_sum = load<2>(log_sums + 2 * row);
    C probability = exp(C(logits[index]) - log_sum[0] - log_sum[1]);
    slope = C(1 - smoothing) * (weight ? weight[label] : 1) * (probability - (c == label));
    if (smoothing > 0) slope += C(smoothing) / classes * (totals[1] * probability - (weight ? weight[c] : 1));
    slope *= grad[row * grad_step] / totals[0];
  }
  out[index] = T(slope);
}
