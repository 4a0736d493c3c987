// out[tokens, outputs] = silu(input gate^T) * (input up^T) for many tokens, on Hopper. Bound by the tensor cores; the
// gate and up results never leave the registers.
//
// A tile is 128 tokens by 128 outputs. Blocks stay resident and take tiles in turn. With PAIRED, two blocks take 256
// tokens together: one fetches the gate's rows and the other the up rows, each for both.
#include "hopper.cuh"

constexpr u32 TILE = 128, BOX_BYTES = TILE * 128, STAGE_BYTES = 3 * BOX_BYTES, STAGES = 4;
constexpr u32 CONSUMERS = 256, BLOCKS = PAIRED ? 2 : 1;
// Tiles go through all the weights for this many token tiles at a time, whose input then stays in L2.
constexpr u32 BAND = 8;

struct Arguments {
  TensorMap weights, input;
  element* out;
  u32 tokens, outputs, columns, out_stride;
};

template <class Visit>
DEVICE void each_tile(const Arguments& a, Visit visit) {
  const u32 token_tiles = (a.tokens + BLOCKS * TILE - 1) / (BLOCKS * TILE), output_tiles = (a.outputs + TILE - 1) / TILE;
  for (u32 tile = blockIdx.x / BLOCKS; tile < token_tiles * output_tiles; tile += gridDim.x / BLOCKS) {
    const u32 band_start = tile / (BAND * output_tiles) * BAND, height = min(BAND, token_tiles - band_start);
    const u32 within = tile % (BAND * output_tiles);
    visit(((band_start + within % height) * BLOCKS + blockIdx.x % BLOCKS) * TILE, within / height * TILE);
  }
}

// Each lane of a quad holds a quarter of four 16-byte runs; afterwards it holds the whole of one.
DEVICE uint4 transpose_quad(u32 (&runs)[4]) {
#pragma unroll
  for (u32 distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (u32 low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const u32 received = __shfl_xor_sync(WHOLE_WARP, upper ? runs[low] : runs[low + distance], distance);
      runs[low] = upper ? received : runs[low];
      runs[low + distance] = upper ? runs[low + distance] : received;
    }
  }
  return make_uint4(runs[0], runs[1], runs[2], runs[3]);
}

DEVICE void write_tile(const Arguments& a, const float (&sums)[TILE], u32 first_token, u32 first_output) {
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u32 token = first_token + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
#pragma unroll
    for (u32 quarter = 0; quarter < 4; ++quarter) {
      u32 runs[4];
#pragma unroll
      for (u32 run = 0; run < 4; ++run) {
        const float* gate = sums + (quarter * 4 + run) * 4 + 2 * half;
        runs[run] = pack(silu(gate[0]) * gate[TILE / 2], silu(gate[1]) * gate[TILE / 2 + 1]);
      }
      const uint4 eight = transpose_quad(runs);
      const u32 output = first_output + quarter * 32 + threadIdx.x % 4 * 8;
      if (token < a.tokens && output < a.outputs) *reinterpret_cast<uint4*>(a.out + u64(token) * a.out_stride + output) = eight;
    }
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1) tiled_gate(const __grid_constant__ Arguments a) {
  __shared__ Barrier filled[STAGES], vacated[STAGES];
  const u32 memory = shared_address(aligned_shared()), blocks = (a.columns + 63) / 64;
  if (threadIdx.x < STAGES) {
    filled[threadIdx.x].init(1);
    vacated[threadIdx.x].init(BLOCKS * CONSUMERS / 32);
    publish_shared();
    a.weights.prefetch(), a.input.prefetch();
  }
  if (PAIRED) sync_cluster();
  else __syncthreads();
  await_inputs();

  u32 count = 0;
  const u32 group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x != CONSUMERS) return;
    const u64 input_policy = cache_policy(false), weight_policy = cache_policy(a.tokens <= BLOCKS * TILE);
    each_tile(a, [&](u32 first_token, u32 first_output) {
      for (u32 block = 0; block < blocks; ++block, ++count) {
        const u32 stage = count % STAGES, to = memory + stage * STAGE_BYTES;
        vacated[stage].wait((count / STAGES & 1) ^ 1);
        filled[stage].arrive_expecting(STAGE_BYTES);
        a.input.copy_box(to, block * 64, first_token, filled[stage], input_policy);
        if (PAIRED) {
          const u32 part = blockIdx.x % 2;
          a.weights.copy_box_to_pair(to + (1 + part) * BOX_BYTES, block * 64, part * a.outputs + first_output, filled[stage], weight_policy);
        } else {
          a.weights.copy_box(to + BOX_BYTES, block * 64, first_output, filled[stage], weight_policy);
          a.weights.copy_box(to + 2 * BOX_BYTES, block * 64, a.outputs + first_output, filled[stage], weight_policy);
        }
      }
    });
    let_next_kernel_start();
    // The block must outlive its partner's last arrivals.
    for (u32 i = 0; i < STAGES; ++i, ++count) vacated[count % STAGES].wait((count / STAGES & 1) ^ 1);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const auto vacate = [&](u32 used) {
      if (PAIRED && threadIdx.x % 32 < 2) vacated[used % STAGES].arrive_in_block(threadIdx.x % 2);
      if (!PAIRED && threadIdx.x % 32 == 0) vacated[used % STAGES].arrive();
    };
    float sums[TILE];
    each_tile(a, [&](u32 first_token, u32 first_output) {
      pin(sums);
      for (u32 block = 0; block < blocks; ++block, ++count) {
        const u32 stage = memory + count % STAGES * STAGE_BYTES;
        const u64 input = tile_descriptor(stage + group * 64 * 128, 1024), weights = tile_descriptor(stage + BOX_BYTES, 1024);
        filled[count % STAGES].wait(count / STAGES & 1);
        begin_products();
#pragma unroll
        for (u32 k = 0; k < 4; ++k) product(sums, advance(input, 32 * k), advance(weights, 32 * k), block + k > 0);
        commit_products();
        await_products<1>();
        if (block > 0) vacate(count - 1);
      }
      await_products<0>();
      pin(sums);
      vacate(count - 1);
      write_tile(a, sums, first_token, first_output);
    });
  }
}
