// What all paged attention shares: the division of a batch, a page's layout, and the online softmax. The file that
// includes it defines PADDED, the elements in a token's row.
//
// A tile of 16 tokens is stored already swizzled (see `tile_offset`), so a plain linear copy gives shared memory that
// `ldmatrix` and `wgmma` read without conflicts.
#pragma once
#include "warp_product.cuh"

constexpr int PAGE_TOKENS = 16, TILE_BYTES = PAGE_TOKENS * PADDED * 2;
constexpr int PROMPT_ROWS = 128;

// One share of one decoding sequence's pages, for its tokens from this row and position on. A negative position is padding.
struct alignas(16) DecodeItem {
  int row, position, first_page;
  unsigned char share, shares;
  u16 tokens;
};

// Up to PROMPT_ROWS consecutive tokens of one sequence.
struct alignas(16) PromptTile {
  int row, rows, position, first_page;
};

// Where elements 8 * chunk .. 8 * chunk + 8 of a row lie, in bytes.
DEVICE u32 tile_offset(u32 row, u32 chunk) {
  return row / 8 * (PADDED * 16) + chunk / 8 * 1024 + row % 8 * 128 + (chunk ^ row) % 8 * 16;
}

// A masked value is multiplied by zero, so an overflow left in a page would reach the page's next owner.
DEVICE float finite(float x) { return fminf(fmaxf(x, -LARGEST_ELEMENT), LARGEST_ELEMENT); }

// E4M3, to the nearest and saturating. Scaled by 2^-120, a float has its exponent, and its subnormals in the same places.
DEVICE char to_fp8(float x) {
  const u32 bits = __float_as_uint(fminf(fabsf(x), 448.0f) * 0x1p-120f);
  return char(__float_as_uint(x) >> 24 & 0x80 | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20);
}

// Of the two odd bytes.
DEVICE u32 from_fp8(u32 bytes) {
  constexpr u32 SHIFT = BFLOAT16 ? 4 : 1, FACTOR = BFLOAT16 ? 0x7b807b80 : 0x5c005c00;  // 2^120, or 2^8
  const u32 small = bytes & 0x80008000 | bytes >> SHIFT & 0x7f007f00 >> SHIFT;
  u32 pair;
  asm("fma.rn." ELEMENT_PTX "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(small), "r"(FACTOR), "r"(0x80008000));
  return pair;
}

struct Softmax {
  float peak[2] = {-INFINITE, -INFINITE};  // already scaled, in base 2
  float total[2] = {};                     // this lane's share
  float decay[2];

  // Turns scores into weights.
  template <int N>
  DEVICE void absorb(float (&scores)[N], float scale_log2) {
    float highest[2] = {-INFINITE, -INFINITE}, shift[2];
#pragma unroll
    for (int i = 0; i < N; ++i) highest[half_of(i)] = fmaxf(highest[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(peak[half], warp_reduce<4>(highest[half], Max()) * scale_log2);
      shift[half] = raised == -INFINITE ? 0.0f : raised;
      decay[half] = exp2_fast(peak[half] - shift[half]);
      peak[half] = raised;
      total[half] *= decay[half];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = exp2_fast(scores[i] * scale_log2 - shift[half_of(i)]);
      total[half_of(i)] += scores[i];
    }
  }

  template <int N>
  DEVICE void rescale(float (&out)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= decay[half_of(i)];
  }
};

// Joins the partial results of a sequence's shares, four columns at a time.
struct Merged {
  float4 out = {0, 0, 0, 0};
  float peak = -INFINITE, total = 0.0f;

  DEVICE void add(float4 other, float2 peak_and_total) {
    const float raised = fmaxf(peak, peak_and_total.x), shift = raised == -INFINITE ? 0.0f : raised;
    const float old = exp2_fast(peak - shift), added = exp2_fast(peak_and_total.x - shift);
    out = make_float4(out.x * old + other.x * added, out.y * old + other.y * added, out.z * old + other.z * added,
                      out.w * old + other.w * added);
    total = total * old + peak_and_total.y * added;
    peak = raised;
  }

  // Where `peak` is already the highest of all.
  DEVICE void add_under_peak(float4 other, float2 peak_and_total) {
    const float added = exp2_fast(peak_and_total.x - (peak == -INFINITE ? 0.0f : peak));
    out = make_float4(out.x + other.x * added, out.y + other.y * added, out.z + other.z * added, out.w + other.w * added);
    total += peak_and_total.y * added;
  }

  DEVICE void write(element* to, float4 factor = {1, 1, 1, 1}) const {
    const float inverse = __fdividef(1.0f, total);
    Packed<4>::store(to, {out.x * inverse * factor.x, out.y * inverse * factor.y, out.z * inverse * factor.z, out.w * inverse * factor.w});
  }
};
