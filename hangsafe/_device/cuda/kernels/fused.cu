// The end of a generated kernel's sums down columns.
#include "fused.cuh"

constexpr int THREADS = 512, LANES = 16;

template <int N>
struct Targets {
  struct {
    void* address;
    int type;  // float32, float16 or bfloat16
    float scale;
  } of[N];
};

// `shares` is dense (sums, slices, columns), and blockIdx.y is the sum. Their order of addition is fixed.
template <int N>
__global__ void finish_sums(Mark mark, const float* shares, int slices, int64 columns, Targets<N> targets) {
  begin(mark);
  int64 column = int64(blockIdx.x) * LANES + threadIdx.x % LANES;
  int tier = threadIdx.x / LANES;
  float sum[1] = {};
  shares += int64(blockIdx.y) * slices * columns + min(column, columns - 1);
#pragma unroll 8
  for (int slice = tier; slice < slices; slice += THREADS / LANES) sum[0] += shares[slice * columns];
  down_columns<THREADS>(sum, tier, LANES, THREADS / LANES);
  if (tier != 0 || column >= columns) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i != blockIdx.y) continue;
    auto [address, type, scale] = targets.of[i];
    if (type == 0) static_cast<float*>(address)[column] = sum[0] * scale;
    if (type == 1) static_cast<float16*>(address)[column] = float16(sum[0] * scale);
    if (type == 2) static_cast<bfloat16*>(address)[column] = bfloat16(sum[0] * scale);
  }
}
