// How packed weights lie in memory, and how they become the tensor cores' operands.
//
// A matrix is [band of 64 rows, block of 128 columns, strip of 16 rows] *units*. A unit is one warp's work: two halves
// of four 16-column steps, in which each lane finds the codes of its own operand registers, and then the factors of
// the unit's groups. A weight is `row scale * (level * scale + offset)`, with the group's two factors in 16 bits.
//
// In a step, register r of a lane holds row lane / 4 + 8 * (r % 2), at the two columns from lane % 4 * 2 + 8 * (r / 2).
#pragma once
#include "common.cuh"

// Those of TABLE have sixteen arbitrary levels. WIDE codes are the weights themselves.
enum Coding : u32 { FP8, INT8, INT6, INT4, TABLE, WIDE };

constexpr u32 BAND_ROWS = 64, BLOCK_COLUMNS = 128, FACTOR_BYTES = 64, NO_COLUMN = ~0u;
// An FP8 code's bits, moved to an element's, give its level over this. Its group's scale makes up for that.
constexpr float FP8_SHORTFALL = BFLOAT16 ? 0x1p120f : 0x1p8f;

__device__ constexpr u32 half_bytes(Coding coding) { return coding == WIDE ? 2048 : coding <= INT8 ? 1024 : coding == INT6 ? 768 : 512; }

struct Weights {
  char* units;
  float* row_scales;
  const u32* order;  // the input's column, or NO_COLUMN, for each of these; null if they are in order
  u32 blocks;
  u32 groups;  // in a unit; 0 if the row's scale is all there is
  Coding coding;
  u32 kind;  // also tells tables apart

  DEVICE u32 unit_bytes(Coding known) const { return 2 * half_bytes(known) + groups * FACTOR_BYTES; }
  DEVICE char* unit(Coding known, u32 row, u32 block) const {
    return units + ((u64(row / BAND_ROWS) * blocks + block) * 4 + row / 16 % 4) * unit_bytes(known);
  }
};

// The low bytes of a table's sixteen elements, and then the high ones.
struct Levels {
  u32 low[4], high[4];
};

DEVICE u32 masked_or(u32 bits, u32 mask, u32 more) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(more));
  return result;
}

DEVICE u32 pick_bytes(u32 first, u32 second, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(second), "r"(selectors));
  return result;
}

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." ELEMENT_PTX "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// `factors` is a scale and then an offset.
DEVICE u32 scaled(u32 levels, u32 factors) {
  u32 result;
  asm("{ .reg .b16 scale, offset; .reg .b32 scales, offsets; mov.b32 {scale, offset}, %2; mov.b32 scales, {scale, scale};"
      " mov.b32 offsets, {offset, offset}; fma.rn." ELEMENT_PTX "x2 %0, %1, scales, offsets; }"
      : "=r"(result) : "r"(levels), "r"(factors));
  return result;
}

// Pairs of 1, of the sign, and of the power of two whose last bit is worth 1, so that small integers can be its fraction.
constexpr u32 ONES = BFLOAT16 ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000, INTEGERS = BFLOAT16 ? 0x43004300 : 0x64006400;

// Register r's levels. `words` starts at the step's codes, and `top` at the upper two bits of six.
template <Coding CODING>
DEVICE u32 levels_of(const u32* words, u32 top, const Levels& table, u32 r) {
  if (CODING == WIDE) return words[r];
  if (CODING == FP8) {
    const u32 codes = r < 2 ? words[r % 2] << 8 : words[r % 2];
    return masked_or(codes >> (BFLOAT16 ? 4 : 1), BFLOAT16 ? 0x07f007f0 : 0x3f803f80, codes & SIGNS);
  }
  if (CODING == INT8) {
    const u32 codes = words[r % 2] >> (r / 2 * 8);
    return multiply_add_pairs(masked_or(codes, 0x00800080, INTEGERS), ONES | SIGNS, masked_or(codes, 0x007f007f, INTEGERS));
  }
  if (CODING == TABLE) {
    const u32 within = (words[0] & 0x77777777) >> (r / 2 * 16), upper = masked_or(words[0] >> 1, 0x44444444, 0x32103210) >> (r / 2 * 16);
    const auto look_up = [&](const u32(&bytes)[4]) {
      return pick_bytes(pick_bytes(bytes[0], bytes[1], within), pick_bytes(bytes[2], bytes[3], within), upper);
    };
    return pick_bytes(look_up(table.low), look_up(table.high), r % 2 ? 0x7362 : 0x5140);
  }
  u32 biased = masked_or(words[0] >> (4 * r), 0x000f000f, INTEGERS);
  if (CODING == INT6) biased = masked_or(r < 2 ? top << (4 - 2 * r) : top >> (2 * r - 4), 0x00300030, biased);
  return multiply_add_pairs(biased, ONES, SIGNS | INTEGERS | (CODING == INT6 ? 0x00200020 : 0x00080008));
}

// A lane's words of one half, which lie in 16-byte vectors so that a warp reads whole lines.
template <u32 WORDS>
DEVICE void load_words(const char* half, u32 lane, u32 (&words)[WORDS]) {
#pragma unroll
  for (u32 i = 0; i < WORDS; i += 4) {
    const uint4 vector = reinterpret_cast<const uint4*>(half)[i * 8 + lane];
    words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
  }
}

// Of the lane's two rows, in one of the unit's eight steps.
template <Coding CODING>
DEVICE uint2 factors_of(const char* unit, u32 groups, u32 step, u32 lane) {
  constexpr u32 NEUTRAL = CODING != FP8 ? ONES & 0xffff : BFLOAT16 ? 0x7b80 : 0x5c00;
  const uint2* factors = reinterpret_cast<const uint2*>(unit + 2 * half_bytes(CODING)) + lane / 4;
  return groups ? factors[step * groups & ~7u] : make_uint2(NEUTRAL, NEUTRAL);
}

// The operands of a half's four steps, without the rows' scales.
template <Coding CODING>
DEVICE void unpack_half(const char* unit, u32 groups, const Levels& table, u32 half, u32 lane, u32 (&operands)[4][4]) {
  constexpr u32 STEP_WORDS = half_bytes(CODING) / 512;
  const char* codes = unit + half * half_bytes(CODING);
  u32 words[4 * STEP_WORDS];
  load_words(codes, lane, words);
  const uint2 tops = CODING == INT6 ? reinterpret_cast<const uint2*>(codes + 512)[lane] : make_uint2(0, 0);
#pragma unroll
  for (u32 step = 0; step < 4; ++step) {
    const uint2 factors = factors_of<CODING>(unit, groups, 4 * half + step, lane);
    const u32 top = (step < 2 ? tops.x : tops.y) >> (step % 2 * 8);
#pragma unroll
    for (u32 r = 0; r < 4; ++r) {
      const u32 levels = levels_of<CODING>(words + step * STEP_WORDS, top, table, r);
      operands[step][r] = CODING == WIDE ? levels : scaled(levels, r % 2 ? factors.y : factors.x);
    }
  }
}
