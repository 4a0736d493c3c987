// The product with packed weights for any card. Bound by reading weights at few tokens, and by shared memory at many.
// Blocks that share a task leave their sums in global memory, and the last to arrive adds them up in a fixed order.
#include "packed_product.cuh"
#include "warp_product.cuh"

DEVICE void fetch(const Arguments& a, const Task& task, u32 memory, u32 block) {
  if (block < task.blocks) {
    const u32 stage = memory + block % a.stages * a.stage_bytes, band_bytes = 4 * task.weights.unit_bytes(CODING);
    const u32 chunk = threadIdx.x % 16, column = (task.first_block + block) * BLOCK_COLUMNS + chunk * 8;
    const u32 bytes = column < a.input_width ? min(16, 2 * (a.input_width - column)) : 0;
    for (u32 row = threadIdx.x / 16; row < task.tokens; row += CONSUMERS / 16)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(stage + chunk / 8 * BOX_BYTES + row * 128 + (chunk ^ row) % 8 * 16),
                   "l"(a.input + u64(task.first_input + row) * a.input_stride + (bytes ? column : 0)), "r"(bytes) : "memory");
    const u32 band = threadIdx.x / 128;
    const char* units = task.weights.unit(CODING, task.first_row(a, band), task.first_block + block);
    for (u32 i = threadIdx.x % 128 * 16; i < band_bytes; i += 128 * 16) copy_async(stage + 2 * BOX_BYTES + band * band_bytes + i, units + i);
  }
  commit_copies();
}

extern "C" __global__ void __launch_bounds__(CONSUMERS, 2) packed_product(const __grid_constant__ Arguments a) {
  __shared__ float scales[TOKENS];
  __shared__ u32 arrived;
  char* memory = aligned_shared();
  const Task task(a);
  if (!task.tokens) return;
  const Finisher finisher(a, task, 0, 1);
  let_next_kernel_start();
  for (u32 block = 0; block + 1 < a.stages; ++block) fetch(a, task, shared_address(memory), block);
  const float2 row_scales = task.row_scales(a);
  if (threadIdx.x < task.tokens) scales[threadIdx.x] = task.token_scale(a, threadIdx.x);

  float sums[TOKENS / 2] = {};
  for (u32 block = 0; block < task.blocks; ++block) {
    if (a.stages == 2) await_copies<0>();
    else if (a.stages == 3) await_copies<1>();
    else await_copies<2>();
    __syncthreads();
    fetch(a, task, shared_address(memory), block + a.stages - 1);
    const char* stage = memory + block % a.stages * a.stage_bytes;
    const char* unit = stage + 2 * BOX_BYTES + threadIdx.x / 32 * task.weights.unit_bytes(CODING);
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      u32 operands[4][4];
      unpack_half<CODING>(unit, task.weights.groups, a.table, half, threadIdx.x % 32, operands);
      multiply_half(sums, operands, shared_address(stage) + half * BOX_BYTES, task.tokens);
    }
  }
  __syncthreads();

  constexpr u32 SUMS = TOKENS * SUM_STRIDE;
  float* own = reinterpret_cast<float*>(memory);
  leave_sums(a.split == 1 ? own : a.partials + blockIdx.x * SUMS, sums, row_scales);
  if (a.split > 1) __threadfence();
  __syncthreads();
  if (a.split > 1) {
    // The count wraps to zero for the next launch.
    if (threadIdx.x == 0) arrived = atomicInc(a.arrivals + blockIdx.x / a.split, a.split - 1) + 1;
    __syncthreads();
    if (arrived < a.split) return;
    __threadfence();
  }
  finisher.finish(a, task, scales, own, [&](u32 part, u32 place) {
    return __ldcg(reinterpret_cast<const float4*>(a.partials + (blockIdx.x - task.part + part) * SUMS + place));
  });
}
