// Attention of 16 query rows by one warp, with the `mma` instructions that Ampere and later have.
#pragma once
#include "attention.cuh"

DEVICE void load_fragments(u32 (&f)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
}

DEVICE void load_transposed_fragments(u32 (&f)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
}

// d[16, 16] += a[16, 16] b[16, 16]
DEVICE void multiply(float* d, const u32 (&a)[4], const u32 (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT_PTX "." ELEMENT_PTX ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[4 * i]), "+f"(d[4 * i + 1]), "+f"(d[4 * i + 2]), "+f"(d[4 * i + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
}

struct WarpAttention {
  Softmax softmax;
  float out[PADDED / 2] = {};

  // `queries` is a 16-row tile and `pages` are whole pages, both in shared memory.
  template <int PAGES>
  DEVICE void attend(const Arguments& a, u32 queries, u32 pages, int first_key, const int (&positions)[2]) {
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
    mask(scores, first_key, positions, a.window);
    softmax.absorb(scores, a.scale_log2);
    softmax.rescale(out);
#pragma unroll
    for (int page = 0; page < PAGES; ++page) {
      u32 weights[4], value[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = pack(scores[8 * page + 2 * i], scores[8 * page + 2 * i + 1]);
#pragma unroll
      for (int n = 0; n < PADDED / 16; ++n) {
        load_transposed_fragments(value, pages + page * PAGE_BYTES + TILE_BYTES + tile_offset(lane % 16, 2 * n + lane / 16));
        multiply(out + 8 * n, weights, value);
      }
    }
  }
};
