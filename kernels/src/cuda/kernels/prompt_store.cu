// Before attention over a prompt: normalises and rotates the queries in place, and the keys into their pages beside
// the values. The grid is (row of a tile, tile); a warp takes a head at a time. Bound by memory bandwidth.
#include "attention.cuh"

constexpr int WARPS = 4, AT_ONCE = 6, HEADS = QUERY_HEADS + (REACH == CROSS ? 0 : 2 * KV_HEADS);

extern "C" __global__ void __launch_bounds__(32 * WARPS) prompt_store(const Arguments a) {
  let_next_kernel_start();
  const PromptTile tile = a.tiles[blockIdx.y];
  if (int(blockIdx.x) >= tile.rows) return;
  const int row = tile.row + blockIdx.x, position = REACH == SHEET ? row : position_in(tile, blockIdx.x);
  const u32 page = a.pages[tile.first_page + position / PAGE_TOKENS];
  const Angles angles(a, row, position);
  element* qkv = a.qkv + u64(row) * QKV_STRIDE;
  await_inputs();
  for (int first = threadIdx.x / 32; first < HEADS; first += WARPS * AT_ONCE) {
    Head heads[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (first + i * WARPS < HEADS) heads[i].load(qkv + (first + i * WARPS) * HEAD_SIZE);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int head = first + i * WARPS;
      if (head < QUERY_HEADS) {
        heads[i].normalise_and_rotate(a.query_norm, a.query_epsilon, angles, angles.query_factor);
        heads[i].store([&](int index) { return qkv + head * HEAD_SIZE + index; });
      } else if (head < min(HEADS, QUERY_HEADS + KV_HEADS)) {
        heads[i].normalise_and_rotate(a.key_norm, a.key_epsilon, angles);
        heads[i].cache(a, page_of(a, page, head - QUERY_HEADS), position % PAGE_TOKENS, false);
      } else if (head < HEADS) {
        heads[i].make_finite();
        heads[i].cache(a, page_of(a, page, head - QUERY_HEADS - KV_HEADS), position % PAGE_TOKENS, true);
      }
    }
  }
}

#if REACH == 3
// Stores rows of keys and values for cross-attention, one block a row. `window` is the first row's key.
extern "C" __global__ void __launch_bounds__(32 * WARPS) cross_store(const Arguments a) {
  let_next_kernel_start();
  await_inputs();
  const int key = a.window + blockIdx.x;
  for (int index = threadIdx.x / 32; index < 2 * KV_HEADS; index += WARPS) {
    Head head;
    head.load(a.qkv + (u64(blockIdx.x) * 2 * KV_HEADS + index) * HEAD_SIZE);
    if (index < KV_HEADS) head.normalise_and_rotate(a.key_norm, a.key_epsilon, Angles(a, 0, 0));
    head.make_finite();
    head.cache(a, page_of(a, a.pages[key / PAGE_TOKENS], index % KV_HEADS), key % PAGE_TOKENS, index >= KV_HEADS);
  }
}
#endif
