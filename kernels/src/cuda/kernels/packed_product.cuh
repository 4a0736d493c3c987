// What the two products with packed weights share: out[tokens, outputs] = input[tokens, columns] weights^T, for one
// matrix or for the experts' tiles. Compiled for one CODES, GROUPS in a unit, and up to TOKENS tokens a task.
//
// A *task* is two bands of weights times a tile of tokens; with a gate, one band is of gate rows and one of up rows.
// Each of eight warps takes a strip. `split` neighbouring blocks share out a task's columns. A stage holds one block of
// columns: the input, and then the eight units. The endings and the pending norm are those of `streamed_product.cu`.
#pragma once
#include "experts.cuh"
#include "hopper.cuh"
#include "packed.cuh"

constexpr Coding CODING = Coding(CODES);
constexpr u32 CONSUMERS = 256, SUM_STRIDE = 2 * BAND_ROWS + 4, BOX_BYTES = TOKENS * 128;
// The most tokens that can have a pending norm.
constexpr u32 SQUARE_STRIDE = 64;

enum Ending : u32 { PLAIN, FLOAT32, GATED, RESIDUAL };

struct Arguments {
  TensorMap input_map;
  Weights weights;       // with `slots`, only its kind counts; tiles of other kinds or groups are left out
  const Weights* slots;  // with `tiles`, for experts
  const Tile* tiles;
  const float* input_scales;   // of each row, or null
  const float* input_squares;  // [input_parts, SQUARE_STRIDE], or null
  char* out;
  const element *bias, *next_weight;
  element* next_normed;
  float* next_squares;
  u32 tokens, token_tiles, row_tiles, outputs, columns, out_stride, pairs_an_input, input_parts;
  u32 tiles_ready;  // routing had ended when this kernel was allowed to start
  Ending ending;
  float epsilon, scale;
  const element* input;
  float* partials;  // without clusters: [block, TOKENS, SUM_STRIDE]
  u32* arrivals;    // and for each task
  Levels table;
  u32 input_width, input_stride, split, stages, stage_bytes, window;
  Handover handover;
};

struct Task {
  Weights weights;
  u32 row_tile, part, first_block, blocks;
  u32 first_token, first_input, tokens;  // 0 tokens: no work
  bool alone;                            // no other task reads these weights
  float scale;

  DEVICE explicit Task(const Arguments& a) : weights(a.weights), scale(a.scale) {
    // Tasks go through all the weights for a few token tiles at a time, whose input then stays in L2.
    const u32 together = a.tiles ? 1 : 8, index = blockIdx.x / a.split, within = index % (together * a.row_tiles);
    const u32 first_tile = index / (together * a.row_tiles) * together, height = min(together, a.token_tiles - first_tile);
    const u32 token_tile = first_tile + within % height;
    row_tile = within / height, part = blockIdx.x % a.split;
    if (a.tiles) {
      if (!a.tiles_ready) await_inputs();
      const uint4 tile = __ldcg(reinterpret_cast<const uint4*>(a.tiles + token_tile));
      first_token = tile.y, tokens = u16(tile.z), alone = tile.z >> 16;
      if (a.ending == GATED) scale = __uint_as_float(tile.w);
      if (tokens) weights = a.slots[tile.x];
      if (weights.kind != a.weights.kind || weights.groups != GROUPS) tokens = 0;
      if (!tokens && blockIdx.x == 0) await_inputs();
    } else {
      first_token = token_tile * TOKENS, tokens = min(TOKENS, a.tokens - first_token), alone = a.token_tiles == 1;
    }
    weights.groups = GROUPS;  // for the compiler
    first_input = first_token / a.pairs_an_input;
    first_block = weights.blocks * part / a.split, blocks = weights.blocks * (part + 1) / a.split - first_block;
  }

  DEVICE u32 first_row(const Arguments& a, u32 band) const {
    return (a.ending == GATED ? band * a.row_tiles + row_tile : 2 * row_tile + band) * BAND_ROWS;
  }

  // Of a consumer's two rows.
  DEVICE float2 row_scales(const Arguments& a) const {
    const float* scales = weights.row_scales + first_row(a, threadIdx.x / 128) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    return make_float2(scales[0], scales[8]);
  }

  DEVICE float token_scale(const Arguments& a, u32 token) const {
    constexpr u32 AT_ONCE = 32;
    const float own = a.input_scales ? scale * __ldcg(a.input_scales + first_input + token) : scale;
    if (TOKENS > 2 * SQUARE_STRIDE || !a.input_squares) return own;
    float squares = 0.0f;
    for (u32 first = 0; first < a.input_parts; first += AT_ONCE) {
      const float* parts = a.input_squares + first * SQUARE_STRIDE + first_token + token;
      float loaded[AT_ONCE];
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) loaded[i] = first + i < a.input_parts ? __ldcg(parts + i * SQUARE_STRIDE) : 0.0f;
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) squares += loaded[i];
    }
    return own * rsqrtf(squares / a.columns + a.epsilon);
  }
};

// A warp's product of one half of a unit with a swizzled box of the input.
DEVICE void multiply_half(float (&sums)[TOKENS / 2], const u32 (&operands)[4][4], u32 box, u32 tokens) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (u32 first = 0; first < TOKENS; first += 8) {
    if (first > 0 && first >= tokens) break;
#pragma unroll
    for (u32 step = 0; step < 4; step += 2) {
      u32 b[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(box + (first + lane % 8) * 128 + ((2 * step + lane / 8) ^ lane % 8) * 16) : "memory");
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        float* d = sums + first / 2;
        const u32* w = operands[step + i];
        asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT_PTX "." ELEMENT_PTX ".f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : VALUES_4(0) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
      }
    }
  }
}

// As float[TOKENS, SUM_STRIDE].
DEVICE void leave_sums(float* to, const float (&sums)[TOKENS / 2], float2 row_scales) {
  to += threadIdx.x % 4 * 2 * SUM_STRIDE + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (u32 i = 0; i < TOKENS / 2; ++i) to[(i / 4 * 8 + i % 2) * SUM_STRIDE + i / 2 % 2 * 8] = sums[i] * (i / 2 % 2 ? row_scales.y : row_scales.x);
}

// Adds up the parts of N places' sums in a fixed order, with eight reads on their way at once. `read` gives four of a
// part's sums, and places from `present` on stay zero.
template <u32 N, class Read>
DEVICE void add_parts(float4 (&sums)[N], u32 parts, u32 first_place, u32 step, u32 present, Read read) {
  constexpr u32 AT_ONCE = 8 / N;
#pragma unroll
  for (u32 i = 0; i < N; ++i) sums[i] = make_float4(0, 0, 0, 0);
  for (u32 first = 0; first < parts; first += AT_ONCE) {
    float4 loaded[8] = {};
#pragma unroll
    for (u32 i = 0; i < 8; ++i)
      if (first + i / N < parts && i % N < present) loaded[i] = read(first + i / N, first_place + i % N * step);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      float4& sum = sums[i % N];
      sum.x += loaded[i].x, sum.y += loaded[i].y, sum.z += loaded[i].z, sum.w += loaded[i].w;
    }
  }
}

// Turns sums into results. Neighbouring threads finish one token, four outputs each, and this block takes every
// `step`th token from `first`. It is made before the products, to hide the wait for what its first pass reads.
struct Finisher {
  u32 first, step;
  Packed<4> next_weight = {}, first_residual = {};

  DEVICE Finisher(const Arguments& a, const Task& task, u32 first, u32 step) : first(first), step(step) {
    const u32 output = task.row_tile * 2 * BAND_ROWS + threadIdx.x % 32 * 4, token = threadIdx.x / 32 * step + first;
    if (a.next_weight && output < a.outputs) next_weight = Packed<4>::load(a.next_weight + output);
    await_inputs();
    if (a.ending == RESIDUAL && token < task.tokens && output < a.outputs)
      first_residual = Packed<4>::load(reinterpret_cast<element*>(a.out) + u64(task.first_token + token) * a.out_stride + output);
    if (TOKENS >= 64 && a.ending == RESIDUAL && threadIdx.x < task.tokens)
      for (u32 column = task.row_tile * 2 * BAND_ROWS; column < min(a.outputs, (task.row_tile + 1) * 2 * BAND_ROWS); column += 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(a.out + 2 * (u64(task.first_token + threadIdx.x) * a.out_stride + column)));
  }

  // An unshared task's sums are in `own`. Otherwise they come from `read`, as in `add_parts`.
  template <class Read>
  DEVICE void finish(const Arguments& a, const Task& task, const float* scales, const float* own, Read read) const {
    if (a.ending == GATED) finish<true>(a, task, scales, own, read);
    else finish<false>(a, task, scales, own, read);
  }

  template <bool WITH_GATE, class Read>
  DEVICE void finish(const Arguments& a, const Task& task, const float* scales, const float* own, Read read) const {
    constexpr u32 LANES = WITH_GATE ? 16 : 32, AT_ONCE = CONSUMERS / LANES, PASSES = TOKENS <= AT_ONCE ? 1 : TOKENS <= 32 ? 2 : TOKENS == 64 ? 4 : 8;
    const u32 offset = threadIdx.x % LANES * 4, output = task.row_tile * LANES * 4 + offset;
    const bool present = output < a.outputs, adds = !WITH_GATE && a.ending == RESIDUAL;
    const auto bias_from = [&](u32 start) { return a.bias && present ? Packed<4>::load(a.bias + start + output) : Packed<4>{}; };
    const Packed<4> bias = bias_from(0), up_bias = bias_from(WITH_GATE ? a.outputs : 0);
    const auto token_in = [&](u32 pass) { return (pass * AT_ONCE + threadIdx.x / LANES) * step + first; };
    const auto index_of = [&](u32 token) { return u64(task.first_token + token) * a.out_stride + output; };
    element* out = reinterpret_cast<element*>(a.out);
    for (u32 start = 0; token_in(start) < task.tokens; start += PASSES) {
      Packed<4> residuals[PASSES] = {};
#pragma unroll
      for (u32 i = 0; i < PASSES; ++i)
        if (adds && present && token_in(start + i) < task.tokens)
          residuals[i] = start + i ? Packed<4>::load(out + index_of(token_in(start + i))) : first_residual;
      const u32 place = token_in(start) * SUM_STRIDE + offset, stride = AT_ONCE * step * SUM_STRIDE;
      const auto gather = [&](float4(&sums)[PASSES], u32 place) {
        if (a.split > 1) return add_parts(sums, a.split, place, stride, (task.tokens - token_in(start) - 1) / (AT_ONCE * step) + 1, read);
#pragma unroll
        for (u32 i = 0; i < PASSES; ++i) sums[i] = *reinterpret_cast<const float4*>(own + place + i * stride);
      };
      float4 sums[PASSES], ups[PASSES] = {};
      gather(sums, place);
      if (WITH_GATE) gather(ups, place + BAND_ROWS);
#pragma unroll
      for (u32 i = 0; i < PASSES; ++i) {
        const u32 token = token_in(start + i);
        if (token >= task.tokens) break;
        float squares = 0.0f;
        if (present) {
          const float4 sum = sums[i], up = ups[i];
          float values[4] = {sum.x, sum.y, sum.z, sum.w}, extra[4] = {up.x, up.y, up.z, up.w};
#pragma unroll
          for (u32 j = 0; j < 4; ++j) {
            values[j] = values[j] * scales[token] + bias[j];
            values[j] = WITH_GATE ? silu(values[j]) * (extra[j] * scales[token] + up_bias[j]) : values[j] + residuals[i][j];
            squares += values[j] * values[j];
            extra[j] = values[j] * next_weight[j];
          }
          if (a.ending == FLOAT32) reinterpret_cast<float4*>(a.out)[index_of(token) / 4] = make_float4(values[0], values[1], values[2], values[3]);
          else Packed<4>::store(out + index_of(token), values);
          if (adds && a.next_weight) Packed<4>::store(a.next_normed + index_of(token), extra);
        }
        if (adds && a.next_weight) {
          squares = warp_reduce(squares, Sum());
          if (offset == 0) a.next_squares[task.row_tile * SQUARE_STRIDE + task.first_token + token] = squares;
        }
      }
    }
  }
};
