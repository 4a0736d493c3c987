// The grouped products of experts for any card: out[pairs, outputs] = input[pairs, columns] weights[slot]^T. Each of
// eight warps takes 16 weight rows and up to TOKENS tokens. A stage holds 64 columns of both. Bound by reading weights
// at few tokens, and by shared memory at many.
#include "experts.cuh"
#include "warp_product.cuh"

constexpr u32 THREADS = 256, WEIGHT_BYTES = TILE_ROWS * 128, STAGE_BYTES = WEIGHT_BYTES + TOKENS * 128;

struct Arguments {
  const element *weights, *input;
  ExpertProduct product;
};

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

template <u32 ROWS>
DEVICE void copy_rows(u32 to, const element* from, u32 rows, u32 stride, u32 first_column) {
  const u32 chunk = threadIdx.x % 8, column = first_column + chunk * 8;
#pragma unroll
  for (u32 first = 0; first < ROWS; first += THREADS / 8) {
    const u32 row = first + threadIdx.x / 8;
    if (row < rows) copy_async(to + swizzled(row, chunk), from + u64(row) * stride + (column < stride ? column : 0), column < stride);
  }
}

template <bool GATED>
DEVICE void run(const Arguments& a) {
  extern __shared__ __align__(16) char memory[];
  await_inputs();
  let_next_kernel_start();
  const ExpertProduct& product = a.product;
  const u32 stride = (product.columns + 7) / 8 * 8, blocks = (stride + 63) / 64, lane = threadIdx.x % 32;
  const auto stage_of = [&](u32 block) { return shared_address(memory) + block % STAGES * STAGE_BYTES; };
  product.each_task<1>([&](const Tile& tile, u32 first_row) {
    const element* weights = a.weights + (u64(tile.slot) * product.slot_rows + first_row) * stride;
    const element* input = a.input + u64(tile.row / product.pairs_an_input) * stride;
    const auto fetch = [&](u32 block) {
      if (block < blocks) {
        copy_rows<TILE_ROWS>(stage_of(block), weights, product.slot_rows - first_row, stride, block * 64);
        copy_rows<TOKENS>(stage_of(block) + WEIGHT_BYTES, input, tile.tokens, stride, block * 64);
      }
      commit_copies();
    };
    __syncthreads();
    for (u32 block = 0; block + 1 < STAGES; ++block) fetch(block);
    float sums[TOKENS / 2] = {};
    for (u32 block = 0; block < blocks; ++block) {
      await_copies<STAGES - 2>();
      __syncthreads();
      fetch(block + STAGES - 1);
      u32 rows[4][4], tokens[4];
#pragma unroll
      for (u32 k = 0; k < 4; ++k) load_fragments(rows[k], stage_of(block) + swizzled(threadIdx.x / 32 * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (u32 first = 0; first < TOKENS; first += 16) {
        if (first >= tile.tokens) break;
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
          load_fragments(tokens, stage_of(block) + WEIGHT_BYTES + swizzled(first + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
          multiply(sums + first / 2, rows[k], tokens);
        }
      }
    }
    product.write<GATED>(tile, first_row, sums);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) experts_gated(const Arguments a) { run<true>(a); }
extern "C" __global__ void __launch_bounds__(THREADS) experts_down(const Arguments a) { run<false>(a); }
