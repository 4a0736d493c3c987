// The product with packed weights on Hopper. One warp copies weights, from before earlier kernels have ended; one copies
// the input; and two warpgroups unpack the weights into registers and multiply. A task's blocks are a cluster.
// Bound by reading weights up to about 32 tokens of four bits or 64 of eight, and then by the tensor cores.
//
// With FP8_INPUT the input has been rounded to FP8, and the codes are multiplied as they are, at twice the rate. Where
// each block of columns has its own scale, the sums are kept in units of the current one.
#include "packed_product.cuh"
#include "streaming.cuh"

// For the fewest tokens, single warps' products are faster than those of warpgroups.
constexpr bool LARGE = TOKENS == 256, WARPS = TOKENS == 8;
constexpr u32 THREADS = CONSUMERS + (LARGE ? 128 : 96);
constexpr u32 BOXES = FP8_INPUT ? 1 : 2, INPUT_BYTES = BOXES * BOX_BYTES;

// d[64, N] += a b[N, 32 bytes]^T, with a in registers.
#if FP8_INPUT
#define PACKED_WGMMA(N, OPERANDS) "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 " OPERANDS ", 1, 1, 1;"
#else
#define PACKED_WGMMA(N, OPERANDS) WGMMA(N) " " OPERANDS ", 1, 1, 1, 0;"
#endif
#define PACKED_PRODUCT(N, COUNT, OPERANDS)                                                        \
  DEVICE void packed_step(float (&d)[COUNT], const u32* a, u64 b) {                               \
    asm volatile(PACKED_WGMMA(N, "{" NAMES_##COUNT "}, " OPERANDS)                                \
                 : VALUES_##COUNT(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));       \
  }

PACKED_PRODUCT(8, 4, "{%4, %5, %6, %7}, %8")
PACKED_PRODUCT(16, 8, "{%8, %9, %10, %11}, %12")
PACKED_PRODUCT(32, 16, "{%16, %17, %18, %19}, %20")
PACKED_PRODUCT(64, 32, "{%32, %33, %34, %35}, %36")
PACKED_PRODUCT(128, 64, "{%64, %65, %66, %67}, %68")
PACKED_PRODUCT(256, 128, "{%128, %129, %130, %131}, %132")

DEVICE void copy_weights(const Arguments& a, const Task& task, u32 memory, Stages& stages) {
  const u64 policy = cache_policy(task.alone);
  const u32 band_bytes = 4 * task.weights.unit_bytes(CODING);
  const char* bands[2] = {task.weights.unit(CODING, task.first_row(a, 0), task.first_block),
                          task.weights.unit(CODING, task.first_row(a, 1), task.first_block)};
  stages.stream_weights(a.stages, a.window, task.blocks, 2 * band_bytes, [&](u32 block, u32 stage, Barrier& done) {
#pragma unroll
    for (u32 band = 0; band < 2; ++band)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                   ::"r"(memory + stage * a.stage_bytes + INPUT_BYTES + band * band_bytes), "l"(bands[band] + block * band_bytes),
                   "r"(band_bytes), "r"(shared_address(&done)), "l"(policy) : "memory");
  });
}

DEVICE void copy_input(const Arguments& a, const Task& task, u32 memory, Stages& stages) {
  const u64 policy = cache_policy(false);
  a.input_map.prefetch();
  stages.stream_input(a.stages, a.handover, task.blocks, INPUT_BYTES, [&](u32 block, u32 stage, Barrier& done) {
#pragma unroll
    for (u32 box = 0; box < BOXES; ++box)
      a.input_map.copy_box(memory + stage * a.stage_bytes + box * BOX_BYTES, ((task.first_block + block) * BOXES + box) * 64, task.first_input, done, policy);
  });
}

// A scale of zero cannot be a unit of the sums, so one that is too small to matter stands for it.
DEVICE float block_scale(u32 factors) {
  const float scale = widen(element(factors)) * (1.0f / FP8_SHORTFALL);
  return copysignf(fmaxf(fabsf(scale), 0x1p-30f), scale);
}

// Returns the unit that each of the thread's two rows of sums is in.
DEVICE float2 consume(const Arguments& a, const Task& task, const char* memory, Stages& stages, float (&sums)[TOKENS / 2]) {
  const u32 lane = threadIdx.x % 32, unit_offset = INPUT_BYTES + threadIdx.x / 32 * task.weights.unit_bytes(CODING);
  float2 units = make_float2(1.0f, 1.0f);
  Ring ring;
  pin(sums);
  for (u32 block = 0, previous = 0; block < task.blocks; ++block, previous = ring.stage, ring.step(a.stages)) {
    const char *stage = memory + ring.stage * a.stage_bytes, *unit = stage + unit_offset;
    const u64 input = tile_descriptor(shared_address(stage), 1024);
    stages.weights_in[ring.stage].wait(ring.parity);
    if (FP8_INPUT && GROUPS) {
      const uint2 factors = factors_of<FP8>(unit, 1, 0, lane);
      const float2 next = make_float2(block_scale(factors.x), block_scale(factors.y));
      const float2 ratios = make_float2(__fdividef(units.x, next.x), __fdividef(units.y, next.y));
      units = next;
      await_products<0>();
      pin(sums);
#pragma unroll
      for (u32 i = 0; i < TOKENS / 2; ++i) sums[i] *= i / 2 % 2 ? ratios.y : ratios.x;
      pin(sums);
    }
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      u32 codes[8], operands[4][4];
      if (FP8_INPUT) {
        load_words(unit + half * half_bytes(FP8), lane, codes);
        pin_operands(codes);
      } else {
        unpack_half<CODING>(unit, task.weights.groups, a.table, half, lane, operands);
#pragma unroll
        for (u32 step = 0; step < 4 && !WARPS; ++step) pin_operands(operands[step]);
      }
      if (half == 0) stages.input_in[ring.stage].wait(ring.parity);
      if (WARPS) {
        multiply_half(sums, operands, shared_address(stage) + half * BOX_BYTES, TOKENS);
        if (half == 1) __syncwarp();
        if (half == 1 && lane == 0) stages.vacated[ring.stage].arrive();
        continue;
      }
      begin_products();
#pragma unroll
      for (u32 step = 0; step < 2 * BOXES; ++step)
        packed_step(sums, FP8_INPUT ? codes + step % 2 * 4 : operands[step], advance(input, half * (FP8_INPUT ? 64 : BOX_BYTES) + 32 * step));
      commit_products();
      await_products<1>();
      if (half == 0 && block > 0 && lane == 0) stages.vacated[previous].arrive();
    }
  }
  if (!WARPS) await_products<0>();
  pin(sums);
  return units;
}

// A bound of 512 threads keeps the narrowest to 64 registers, which leaves room for attention beside two blocks.
extern "C" __global__ void __launch_bounds__(WARPS ? 512 : THREADS, TOKENS <= 32 ? 2 : 1) packed_product(const __grid_constant__ Arguments a) {
  __shared__ Stages stages;
  __shared__ float scales[TOKENS];
  char* memory = aligned_shared();
  if (a.handover == ON_START) let_next_kernel_start();
  stages.init(a.stages, CONSUMERS);
  Task task(a);
  if (!__shfl_sync(WHOLE_WARP, task.tokens, 0)) return;
  task.blocks = __shfl_sync(WHOLE_WARP, task.blocks, 0);

  const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp >= CONSUMERS / 32) {
    if (LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == CONSUMERS) copy_weights(a, task, shared_address(memory), stages);
    if (threadIdx.x == CONSUMERS + 32) copy_input(a, task, shared_address(memory), stages);
    if (warp == CONSUMERS / 32 + 2) {
      await_inputs();
      for (u32 token = threadIdx.x % 32; token < task.tokens; token += 32) scales[token] = task.token_scale(a, token);
      __syncwarp();
      signal_threads(1, CONSUMERS + 32);
    }
    __syncwarp();
    if (a.split > 1) sync_cluster(), outlive_cluster_reads();
  } else {
    if (LARGE) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const float2 row_scales = task.row_scales(a);
    const Finisher finisher(a, task, task.part, a.split);
    float sums[TOKENS / 2] = {}, *own = reinterpret_cast<float*>(memory);
    const float2 units = consume(a, task, memory, stages, sums);
    let_next_kernel_start();
    sync_threads(1, CONSUMERS + 32);
    leave_sums(own, sums, make_float2(row_scales.x * units.x, row_scales.y * units.y));
    if (a.split > 1) sync_cluster();
    else sync_threads(2, CONSUMERS);
    finisher.finish(a, task, scales, own, [&](u32 part, u32 place) { return load_from_block(part, own + place); });
    if (a.split > 1) outlive_cluster_reads();
  }
}
