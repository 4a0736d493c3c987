// Attention of 16 query rows by one warp, with the `mma` instructions that Ampere and later have.
#pragma once
#include "attention.cuh"

// 16 elements of a page's keys, or of its values, as the right side of a product.
template <bool VALUES>
DEVICE void load_cached(u32 (&f)[4], u32 page, int run) {
  const u32 lane = threadIdx.x % 32, tile = page + VALUES * CACHED_BYTES;
  if (!FP8_CACHE && VALUES) return load_transposed_fragments(f, tile + tile_offset(lane % 16, 2 * run + lane / 16));
  if (!FP8_CACHE) return load_fragments(f, tile + tile_offset(lane % 8 + lane / 16 * 8, 2 * run + lane / 8 % 2));
  const u32 address = tile + run * 256 + lane % 16 * 16;
  u32 halves[2];
  if (VALUES) asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(halves[0]), "=r"(halves[1]) : "r"(address) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(halves[0]), "=r"(halves[1]) : "r"(address) : "memory");
#pragma unroll
  for (int half = 0; half < 2; ++half)
    f[VALUES ? half : 2 * half] = from_fp8(halves[half] << 8), f[VALUES ? half + 2 : 2 * half + 1] = from_fp8(halves[half]);
}

struct WarpAttention {
  Softmax softmax;
  float out[PADDED / 2] = {};

  // `queries` is a 16-row tile and `pages` are whole pages, both in shared memory.
  template <int PAGES>
  DEVICE void attend(const Arguments& a, u32 queries, u32 pages, int first_key, const QueryRows& rows) {
    const u32 lane = threadIdx.x % 32;
    float scores[8 * PAGES] = {};
#pragma unroll
    for (int k = 0; k < PADDED / 16; ++k) {
      u32 query[4], key[4];
      load_fragments(query, queries + tile_offset(lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (int page = 0; page < PAGES; ++page) {
        load_cached<false>(key, pages + page * PAGE_BYTES, k);
        multiply(scores + 8 * page, query, key);
      }
    }
    mask(a, scores, first_key, rows);
    softmax.absorb(scores, a.scale_log2);
    softmax.rescale(out);
#pragma unroll
    for (int page = 0; page < PAGES; ++page) {
      u32 weights[4], value[4];
      pack_block(weights, scores + 8 * page);
#pragma unroll
      for (int n = 0; n < PADDED / 16; ++n) {
        load_cached<true>(value, pages + page * PAGE_BYTES, n);
        multiply(out + 8 * n, weights, value);
      }
    }
  }
};
