// out[tokens, rows] = input[tokens, columns] weights[rows, columns]^T for a few tokens, on Hopper. It is bound by
// reading the weights, so a block starts to copy them while earlier kernels still run, and the bias, the gate, the
// residual and the next norm all happen here.
//
// A block owns ROWS rows and TOKENS tokens. The grid is (split, row tiles, token tiles): the blocks of a cluster
// share out the columns, then add their sums through shared memory.
//
// A norm is `hidden * weight / rms`. The residual product writes `hidden * weight` and each tile's sum of squares;
// the product that reads them divides its own result by the rms.
#include "streaming.cuh"

constexpr u32 CONSUMERS = 2 * ROWS, THREADS = CONSUMERS + 96;
constexpr u32 BOX_ROWS = 32, BOX_BYTES = BOX_ROWS * 128;
constexpr u32 WEIGHT_BYTES = ROWS * 128, STAGE_BYTES = WEIGHT_BYTES + TOKENS * 128;
constexpr u32 SUM_STRIDE = ROWS + 4;

enum Ending { PLAIN, WIDE, GATED, RESIDUAL };

struct Arguments {
  TensorMap weights, input;
  void* out;
  const element* bias;
  const float* input_squares;  // [input_parts, square_stride], or null if the input is ready as it is
  const element* next_weight;  // null if no norm follows
  element* next_normed;
  float* next_squares;
  u32 tokens, outputs, columns, out_stride;
  u32 stages, window, input_parts, square_stride;
  Handover handover;
  float epsilon, scale;
};

template <Ending ENDING>
DEVICE u32 box_row(const Arguments& a, u32 box) {
  if (ENDING != GATED) return blockIdx.y * ROWS + box * BOX_ROWS;
  constexpr u32 HALF = ROWS / BOX_ROWS / 2;
  return box / HALF * a.outputs + blockIdx.y * (ROWS / 2) + box % HALF * BOX_ROWS;
}

// A stage holds 64 columns of the weights and of the input.
template <Ending ENDING>
DEVICE void copy_weights(const Arguments& a, u32 memory, Stages& stages, u32 first_block, u32 blocks) {
  const u64 policy = cache_policy(gridDim.z == 1);
  stages.stream_weights(a.stages, a.window, blocks, WEIGHT_BYTES, [&](u32 block, u32 stage, Barrier& done) {
#pragma unroll
    for (u32 box = 0; box < ROWS / BOX_ROWS; ++box)
      a.weights.copy_box(memory + stage * STAGE_BYTES + box * BOX_BYTES, (first_block + block) * 64, box_row<ENDING>(a, box), done, policy);
  });
}

DEVICE void copy_input(const Arguments& a, u32 memory, Stages& stages, u32 first_block, u32 blocks) {
  const u64 policy = cache_policy(false);
  a.input.prefetch();
  stages.stream_input(a.stages, a.handover, blocks, STAGE_BYTES - WEIGHT_BYTES, [&](u32 block, u32 stage, Barrier& done) {
    a.input.copy_box(memory + stage * STAGE_BYTES + WEIGHT_BYTES, (first_block + block) * 64, blockIdx.z * TOKENS, done, policy);
  });
}

// Leaves this block's sums at the start of its memory, as float[TOKENS, SUM_STRIDE].
DEVICE void consume(const Arguments& a, char* memory, Stages& stages, u32 blocks) {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 group = __shfl_sync(WHOLE_WARP, warp / 4, 0);
  float sums[TOKENS / 2] = {};
  Ring ring;
  pin(sums);
  for (u32 block = 0, previous = 0; block < blocks; ++block, previous = ring.stage, ring.step(a.stages)) {
    const u32 stage = shared_address(memory) + ring.stage * STAGE_BYTES;
    const u64 weights = tile_descriptor(stage + group * 64 * 128, 1024), input = tile_descriptor(stage + WEIGHT_BYTES, 1024);
    stages.weights_in[ring.stage].wait(ring.parity);
    stages.input_in[ring.stage].wait(ring.parity);
    begin_products();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) product(sums, advance(weights, 32 * k), advance(input, 32 * k), true);
    commit_products();
    await_products<1>();
    if (block > 0 && lane == 0) stages.vacated[previous].arrive();
  }
  await_products<0>();
  pin(sums);
  sync_threads(1, CONSUMERS);
  float* out = reinterpret_cast<float*>(memory) + lane % 4 * 2 * SUM_STRIDE + warp * 16 + lane / 4;
#pragma unroll
  for (u32 i = 0; i < TOKENS / 2; ++i) out[(i / 4 * 8 + i % 2) * SUM_STRIDE + i / 2 % 2 * 8] = sums[i];
}

DEVICE void find_scales(const Arguments& a, float* scales, u32 tokens) {
  constexpr u32 AT_ONCE = 32;
  await_inputs();
  for (u32 token = threadIdx.x % 32; token < tokens; token += 32) {
    float squares = 0.0f;
    for (u32 first = 0; first < a.input_parts; first += AT_ONCE) {
      const float* parts = a.input_squares + first * a.square_stride + blockIdx.z * TOKENS + token;
      float loaded[AT_ONCE];
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) loaded[i] = first + i < a.input_parts ? __ldcg(parts + i * a.square_stride) : 0.0f;
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) squares += loaded[i];
    }
    scales[token] = a.scale * (a.input_squares ? rsqrtf(squares / a.columns + a.epsilon) : 1.0f);
  }
}

DEVICE void finish_sums(const float* own, float scale, const float (&bias)[4], float (&values)[4]) {
  float4 sum = make_float4(0, 0, 0, 0);
  if (gridDim.x == 1) {
    sum = *reinterpret_cast<const float4*>(own);
  } else {
#pragma unroll 4
    for (u32 block = 0; block < gridDim.x; ++block) {
      const float4 part = load_from_block(block, own);
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
  }
  values[0] = sum.x * scale + bias[0], values[1] = sum.y * scale + bias[1];
  values[2] = sum.z * scale + bias[2], values[3] = sum.w * scale + bias[3];
}

template <Ending ENDING>
DEVICE void run(const Arguments& a) {
  __shared__ Stages stages;
  __shared__ float scales[TOKENS];
  char* memory = aligned_shared();
  if (a.handover == ON_START) let_next_kernel_start();
  stages.init(a.stages, CONSUMERS);

  const u32 all_blocks = (a.columns + 63) / 64, split = gridDim.x;
  const u32 first_block = all_blocks * blockIdx.x / split, blocks = all_blocks * (blockIdx.x + 1) / split - first_block;
  const u32 tokens = min(TOKENS, a.tokens - blockIdx.z * TOKENS);

  // In the ending, LANES neighbouring threads finish one token, four outputs each.
  constexpr u32 OUTPUTS = ENDING == GATED ? ROWS / 2 : ROWS, LANES = OUTPUTS / 4;
  constexpr u32 AT_ONCE = CONSUMERS / LANES, PASSES = (TOKENS + AT_ONCE - 1) / AT_ONCE;
  const u32 offset = threadIdx.x % LANES * 4, output = blockIdx.y * OUTPUTS + offset;
  const auto token_in = [&](u32 pass) { return (pass * AT_ONCE + threadIdx.x / LANES) * split + blockIdx.x; };
  const auto index_of = [&](u32 token) { return u64(blockIdx.z * TOKENS + token) * a.out_stride + output; };
  float bias[4] = {}, up_bias[4] = {};
  Packed<4> next_weight = {}, residuals[PASSES] = {};

  const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp < CONSUMERS / 32) {
    if (a.bias && output < a.outputs) {
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        bias[j] = widen(a.bias[output + j]);
        if (ENDING == GATED) up_bias[j] = widen(a.bias[a.outputs + output + j]);
      }
    }
    if (ENDING == RESIDUAL && a.next_weight && output < a.outputs) next_weight = Packed<4>::load(a.next_weight + output);
    await_inputs();
    if (ENDING == RESIDUAL) {
#pragma unroll
      for (u32 pass = 0; pass < PASSES; ++pass)
        if (token_in(pass) < tokens && output < a.outputs)
          residuals[pass] = Packed<4>::load(static_cast<const element*>(a.out) + index_of(token_in(pass)));
    }
    consume(a, memory, stages, blocks);
    let_next_kernel_start();
  } else if (warp == CONSUMERS / 32) {
    if (threadIdx.x % 32 == 0) copy_weights<ENDING>(a, shared_address(memory), stages, first_block, blocks);
  } else if (warp == CONSUMERS / 32 + 1) {
    if (threadIdx.x % 32 == 0) copy_input(a, shared_address(memory), stages, first_block, blocks);
  } else {
    find_scales(a, scales, tokens);
  }
  __syncwarp();
  if (split > 1) sync_cluster();
  else __syncthreads();

#pragma unroll
  for (u32 pass = 0; pass < PASSES; ++pass) {
    if (warp >= CONSUMERS / 32 || pass * AT_ONCE * split >= tokens) break;
    const u32 token = token_in(pass);
    float squares = 0.0f;
    if (token < tokens && output < a.outputs) {
      const float* sums = reinterpret_cast<const float*>(memory) + token * SUM_STRIDE + offset;
      float values[4], extra[4];
      finish_sums(sums, scales[token], bias, values);
      if (ENDING == GATED) finish_sums(sums + ROWS / 2, scales[token], up_bias, extra);
#pragma unroll
      for (u32 j = 0; j < 4; ++j) {
        if (ENDING == GATED) values[j] = silu(values[j]) * extra[j];
        if (ENDING == RESIDUAL) {
          values[j] += residuals[pass][j];
          squares += values[j] * values[j];
          extra[j] = values[j] * next_weight[j];
        }
      }
      if (ENDING == WIDE)
        *reinterpret_cast<float4*>(static_cast<float*>(a.out) + index_of(token)) = make_float4(values[0], values[1], values[2], values[3]);
      else
        Packed<4>::store(static_cast<element*>(a.out) + index_of(token), values);
      if (ENDING == RESIDUAL && a.next_weight) Packed<4>::store(a.next_normed + index_of(token), extra);
    }
    if (ENDING == RESIDUAL && a.next_weight) {
      squares = warp_reduce<LANES>(squares, Sum());
      if (token < tokens && offset == 0) a.next_squares[blockIdx.y * a.square_stride + blockIdx.z * TOKENS + token] = squares;
    }
  }
  if (split > 1) outlive_cluster_reads();
}

#define ENTRY(name, ENDING) \
  extern "C" __global__ void __launch_bounds__(THREADS) name(const __grid_constant__ Arguments a) { run<ENDING>(a); }

ENTRY(product_plain, PLAIN)
ENTRY(product_wide, WIDE)
ENTRY(product_gated, GATED)
ENTRY(product_residual, RESIDUAL)
