// Attention of 16 query rows by one warp, with the `mma` instructions that Ampere and later have.
#pragma once
#include "attention.cuh"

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
        load_fragments(key, pages + page * PAGE_BYTES + tile_offset(lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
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
        load_transposed_fragments(value, pages + page * PAGE_BYTES + TILE_BYTES + tile_offset(lane % 16, 2 * n + lane / 16));
        multiply(out + 8 * n, weights, value);
      }
    }
  }
};
