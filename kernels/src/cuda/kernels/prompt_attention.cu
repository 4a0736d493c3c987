// Attention of a prompt tile over its sequence's pages, for any card and head size. The grid is (query head,
// tile); eight warps take 16 rows each, and STAGE_PAGES pages are copied while the last ones are used. Bound by the
// tensor cores.
#include "warp_attention.cuh"

constexpr int THREADS = 2 * PROMPT_ROWS, STAGE_BYTES = STAGE_PAGES * PAGE_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS) prompt_attention(const Arguments a) {
  extern __shared__ __align__(16) char memory[];
  let_next_kernel_start();
  const PromptTile tile = a.tiles[blockIdx.y];
  const u32 stages = shared_address(memory), queries = stages + 2 * STAGE_BYTES;
  const int window = window_of(a, tile.row);
  const int lowest = first_visible(window, tile.position) / PAGE_TOKENS, newest = position_in(tile, tile.rows - 1) / PAGE_TOKENS;
  const auto fetch = [&](int first, int stage) {
#pragma unroll
    for (int page = 0; page < STAGE_PAGES; ++page) {
      const char* from = page_of(a, a.pages[tile.first_page + min(first + page, newest)], blockIdx.x / GROUP);
      for (int i = threadIdx.x * 16; i < PAGE_BYTES; i += THREADS * 16) copy_async(stages + stage * STAGE_BYTES + page * PAGE_BYTES + i, from + i);
    }
    commit_copies();
  };
  await_inputs();
  copy_queries(a, tile, blockIdx.x, queries);
  fetch(lowest, 0);

  const int warp = threadIdx.x / 32, row = warp * 16 + threadIdx.x % 32 / 4, head = blockIdx.x;
  const QueryRows rows{{position_in(tile, row), position_in(tile, row + 8)}, {head, head}, window};
  WarpAttention attention;
  for (int first = lowest, stage = 0; first <= newest; first += STAGE_PAGES, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (first + STAGE_PAGES <= newest) fetch(first + STAGE_PAGES, stage ^ 1);
    if (warp * 16 < tile.rows && first * PAGE_TOKENS <= position_in(tile, warp * 16 + 15))
      attention.attend<STAGE_PAGES>(a, queries + warp * TILE_BYTES, stages + stage * STAGE_BYTES, first * PAGE_TOKENS, rows);
  }
  write_rows(a, tile, head, attention.softmax, attention.out);
}
