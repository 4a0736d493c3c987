// Makes packed weights and reads single rows of them, and prepares the inputs that some need. One block a row.
//
// Rows arrive as *records*: a byte for each code of whole blocks, and then a float scale and offset for each group.
#include "experts.cuh"
#include "packed.cuh"

struct PackArguments {
  Weights weights;
  char* records;
  const element* plain;  // rows to round, or those of WIDE
  u32 first_row, record_bytes, width, stride;

  DEVICE unsigned char* codes() const { return reinterpret_cast<unsigned char*>(records + u64(blockIdx.x) * record_bytes); }
  DEVICE float2* factors() const { return reinterpret_cast<float2*>(codes() + weights.blocks * BLOCK_COLUMNS); }
  DEVICE element value(u32 column) const { return column < width ? plain[u64(blockIdx.x) * stride + column] : 0; }
};

constexpr float LARGEST_FP8 = 448.0f, LEAST_SCALE = 0x1p-126f;

DEVICE float power_of_two_from(float least) { return __uint_as_float((__float_as_uint(fmaxf(least, LEAST_SCALE)) + 0x7fffff) & 0x7f800000); }

// These two are the device's copy of `Quantisation::round`.
extern "C" __global__ void round_to_fp8(const __grid_constant__ PackArguments a) {
  await_inputs();
  float largest = 0.0f;
  for (u32 i = threadIdx.x; i < a.width; i += blockDim.x) largest = fmaxf(largest, fabsf(widen(a.value(i))));
  const float scale = power_of_two_from(block_reduce(largest, Max(), 0.0f) / LARGEST_FP8);
  if (threadIdx.x == 0) *a.factors() = make_float2(scale, 0.0f);
  for (u32 i = threadIdx.x; i < a.weights.blocks * BLOCK_COLUMNS; i += blockDim.x) {
    const float level = widen(a.value(i)) / scale, magnitude = fminf(fabsf(level), LARGEST_FP8);
    const u32 bits = __float_as_uint(magnitude) - (120 << 23);
    const u32 code = magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 512.0f) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    a.codes()[i] = code | (__float_as_uint(level) >> 24 & 0x80);
  }
}

// A warp takes a group, which is a block.
extern "C" __global__ void round_to_int4(const __grid_constant__ PackArguments a) {
  await_inputs();
  for (u32 block = threadIdx.x / 32; block < a.weights.blocks; block += blockDim.x / 32) {
    const u32 first = block * BLOCK_COLUMNS + threadIdx.x % 32 * 4, end = min(first + 4, a.width);
    float greatest = -INFINITE, negated_least = -INFINITE;
    for (u32 i = first; i < end; ++i) greatest = fmaxf(greatest, widen(a.value(i))), negated_least = fmaxf(negated_least, -widen(a.value(i)));
    const float least = -warp_reduce(negated_least, Max()), scale = fmaxf((warp_reduce(greatest, Max()) - least) / 15.0f, LEAST_SCALE);
    for (u32 i = first; i < first + 4; ++i) a.codes()[i] = i < end ? __float2uint_rn((widen(a.value(i)) - least) / scale) : 0;
    if (threadIdx.x % 32 == 0) a.factors()[block] = make_float2(scale, least + 8.0f * scale);
  }
}

// The row's scale is a power of two that brings its groups' factors into range, so it adds no rounding.
DEVICE void pack_factors(const PackArguments& a, u32 row) {
  const Weights& weights = a.weights;
  const u32 count = weights.blocks * weights.groups;
  float largest = 0.0f;
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) largest = fmaxf(largest, fmaxf(fabsf(a.factors()[i].x), fabsf(a.factors()[i].y) / 256.0f));
  const float row_scale = power_of_two_from(block_reduce(largest, Max(), 0.0f));
  if (threadIdx.x == 0) weights.row_scales[row] = count ? row_scale : weights.coding == WIDE ? 1.0f : a.factors()->x;
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    char* factors = weights.unit(weights.coding, row, i / weights.groups) + 2 * half_bytes(weights.coding) + i % weights.groups * FACTOR_BYTES;
    const float scale = a.factors()[i].x / row_scale * (weights.coding == FP8 ? FP8_SHORTFALL : 1.0f);
    reinterpret_cast<u32*>(factors)[row % 8 * 2 + row / 8 % 2] = pack(scale, a.factors()[i].y / row_scale);
  }
}

// Into zeros. Two rows share some words, and may come in different launches.
extern "C" __global__ void pack_rows(const __grid_constant__ PackArguments a) {
  await_inputs();
  const u32 row = a.first_row + blockIdx.x;
  const Coding coding = a.weights.coding;
  pack_factors(a, row);
  for (u32 i = threadIdx.x; i < a.weights.blocks * 32; i += blockDim.x) {
    const u32 lane = row % 8 * 4 + i % 4, step = i / 4 % 4, lower = row / 8 % 2;
    u32* half = reinterpret_cast<u32*>(a.weights.unit(coding, row, i / 32) + i / 16 % 2 * half_bytes(coding));
    const auto word = [&](u32 index) { return half + index / 4 * 128 + lane * 4 + index % 4; };
    u32 bits = 0, top = 0;
    for (u32 j = 0; j < 4; ++j) {
      const u32 r = lower + j / 2 * 2, second = j % 2, column = i / 4 * 16 + i % 4 * 2 + j / 2 * 8 + second;
      if (coding == WIDE) {
        reinterpret_cast<element*>(word(4 * step + r))[second] = a.value(column);
        continue;
      }
      const u32 code = a.codes()[column];
      bits |= coding <= INT8 ? code << (r / 2 * 8 + 16 * second) : (code & 15) << (coding == TABLE ? 8 * r + 4 * second : 4 * r + 16 * second);
      top |= (code >> 4 & 3) << (step % 2 * 8 + 2 * r + 16 * second);
    }
    if (coding <= INT8) *word(2 * step + lower) = bits;
    else if (coding != WIDE) atomicOr(word(step), bits);
    if (coding == INT6) atomicOr(half + 128 + lane * 2 + step / 2, top);
  }
}

struct UnpackArguments {
  Weights weights;
  const int* tokens;  // as `embed` takes them; null for each row in turn
  const u32* last_chosen;
  element* out;
  Levels table;
  u32 first_token, rows, width, stride;
  u32 clears;  // the rows of tokens that these weights lack
  float scale;
};

template <Coding CODING>
DEVICE void unpack_row(const UnpackArguments& a, u32 row, element* out) {
  const float scale = a.scale * a.weights.row_scales[row];
  for (u32 i = threadIdx.x; i < a.weights.blocks * 8; i += blockDim.x) {
    u32 operands[4][4];
    unpack_half<CODING>(a.weights.unit(CODING, row, i / 8), a.weights.groups, a.table, i / 4 % 2, row % 8 * 4 + i % 4, operands);
#pragma unroll
    for (u32 j = 0; j < 8; ++j) {
      const float2 pair = unpack(row / 8 % 2 ? operands[j / 2][j % 2 * 2 + 1] : operands[j / 2][j % 2 * 2]);
      const u32 column = i / 4 * 64 + j * 8 + i % 4 * 2;
      const uint2 to = a.weights.order ? make_uint2(a.weights.order[column], a.weights.order[column + 1]) : make_uint2(column, column + 1);
      if (to.x < a.width) out[to.x] = narrow(pair.x * scale);
      if (to.y < a.width) out[to.y] = narrow(pair.y * scale);
    }
  }
}

extern "C" __global__ void unpack_rows(const __grid_constant__ UnpackArguments a) {
  let_next_kernel_start();
  const int input = a.tokens ? a.tokens[blockIdx.x] : int(blockIdx.x);
  await_inputs();
  const u32 row = (input < 0 ? a.last_chosen[-1 - input] : u32(input)) - a.first_token;
  element* out = a.out + u64(blockIdx.x) * a.stride;
  if (row >= a.rows) {
    for (u32 i = threadIdx.x; a.clears && i < a.width; i += blockDim.x) out[i] = 0;
    return;
  }
  switch (a.weights.coding) {
    case FP8: return unpack_row<FP8>(a, row, out);
    case INT8: return unpack_row<INT8>(a, row, out);
    case INT6: return unpack_row<INT6>(a, row, out);
    case INT4: return unpack_row<INT4>(a, row, out);
    case TABLE: return unpack_row<TABLE>(a, row, out);
    case WIDE: return unpack_row<WIDE>(a, row, out);
  }
}

struct InputArguments {
  Weights weights;
  const Weights* slots;  // with `tiles`, for experts
  const Tile* tiles;
  const element* input;
  element* out;
  float* scales;
  u32 width, in_stride, out_stride, pairs_an_input;
};

// Puts columns in the weights' order. The grid is (rows or tiles, tokens of a tile).
extern "C" __global__ void order_columns(const __grid_constant__ InputArguments a) {
  let_next_kernel_start();
  await_inputs();
  const Tile tile = a.tiles ? a.tiles[blockIdx.x] : Tile{0, blockIdx.x, 1};
  if (blockIdx.y >= tile.tokens) return;
  const Weights weights = a.tiles ? a.slots[tile.slot] : a.weights;
  const element* from = a.input + u64(tile.row / a.pairs_an_input + blockIdx.y) * a.in_stride;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < weights.blocks * BLOCK_COLUMNS; i += blockDim.x) {
    const u32 column = weights.order ? weights.order[i] : i;
    a.out[u64(tile.row + blockIdx.y) * a.out_stride + i] = column < a.width ? from[column] : 0;
  }
}

#if __CUDA_ARCH__ >= 900
DEVICE u32 fp8_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds a row to FP8 under one scale. Each step's columns take the order of the bytes in the weights' words.
extern "C" __global__ void round_input(const __grid_constant__ InputArguments a) {
  let_next_kernel_start();
  await_inputs();
  const element* from = a.input + u64(blockIdx.x) * a.in_stride;
  // A row's padding may hold what an earlier step's unused rows left there.
  const auto eight = [&](u32 column) {
    if (column + 8 <= a.width) return Packed<8>::load(from + column);
    Packed<8> last = {};
#pragma unroll
    for (u32 j = 0; j < 8; ++j) last.pairs[j / 2] |= column + j < a.width ? u32(from[column + j]) << (j % 2 * 16) : 0;
    return last;
  };
  float largest = 0.0f;
#pragma unroll 4
  for (u32 i = threadIdx.x * 8; i < a.width; i += blockDim.x * 8) {
    const auto x = eight(i);
#pragma unroll
    for (int j = 0; j < 8; ++j) largest = fmaxf(largest, fabsf(x[j]));
  }
  const float scale = fmaxf(block_reduce(largest, Max(), 0.0f) / LARGEST_FP8, LEAST_SCALE), inverse = 1.0f / scale;
  if (threadIdx.x == 0) a.scales[blockIdx.x] = scale;
#pragma unroll 2
  for (u32 i = threadIdx.x * 16; i < a.weights.blocks * BLOCK_COLUMNS; i += blockDim.x * 16) {
    const auto low = eight(i), high = eight(i + 8);
    const auto word = [&](int j) { return fp8_pair(low[j] * inverse, high[j] * inverse) | fp8_pair(low[j + 1] * inverse, high[j + 1] * inverse) << 16; };
    *reinterpret_cast<uint4*>(a.out + u64(blockIdx.x) * a.out_stride + i / 2) = make_uint4(word(0), word(2), word(4), word(6));
  }
}
#endif
