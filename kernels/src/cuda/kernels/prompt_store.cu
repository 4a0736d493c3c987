// Before attention over a prompt: normalises and rotates the queries in place, and the keys into their pages beside
// the values. The grid is (row of a tile, tile); a warp takes a head at a time. Bound by memory bandwidth.
#include "attention.cuh"

constexpr int WARPS = 4, AT_ONCE = 6, HEADS = QUERY_HEADS + 2 * KV_HEADS;

extern "C" __global__ void __launch_bounds__(32 * WARPS) prompt_store(const Arguments a) {
  let_next_kernel_start();
  const PromptTile tile = a.tiles[blockIdx.y];
  if (int(blockIdx.x) >= tile.rows) return;
  const int position = tile.position + blockIdx.x;
  const u32 page = a.pages[tile.first_page + position / PAGE_TOKENS];
  const Angles angles(a, position);
  element* qkv = a.qkv + u64(tile.row + blockIdx.x) * QKV_STRIDE;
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
      } else if (head < QUERY_HEADS + KV_HEADS) {
        heads[i].normalise_and_rotate(a.key_norm, a.key_epsilon, angles);
        heads[i].store_in_tile(page_of(a, page, head - QUERY_HEADS), position % PAGE_TOKENS);
      } else if (head < HEADS) {
        heads[i].make_finite();
        heads[i].store_in_tile(page_of(a, page, head - QUERY_HEADS - KV_HEADS) + TILE_BYTES, position % PAGE_TOKENS);
      }
    }
  }
}
