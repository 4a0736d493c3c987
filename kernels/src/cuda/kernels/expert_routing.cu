// The kernels around the experts' products: `route` chooses each token's experts, `gather` sorts the pairs by expert,
// and `combine` sums their results. Compiled for one HIDDEN size and one rule of routing. At a few tokens they are
// bound by latency, and at many by memory bandwidth.
#include "experts.cuh"

constexpr u32 STRIDE = (HIDDEN + 7) / 8 * 8, PER_LANE = (EXPERTS + 31) / 32, ROW_THREADS = 256;
// Counters lie this far apart, because atomics on one cache line take turns.
constexpr u32 SPACING = 8;

struct alignas(8) Held {
  int slot;  // negative if the expert is not here
  u16 copy, copies;
};

struct alignas(16) Pair {
  int expert;  // negative if another rank serves it
  u32 row;     // among its expert's pairs, until `gather` makes it a row of the buffers
  float weight, input_scale;
};

struct Arguments {
  const float *logits, *bias;
  const Held* held;
  u64* counts;  // for each expert, then the steps, then the experts used
  u32* sizes;   // each expert's pairs; zero between layers
  Pair* pairs;
  Tile* tiles;
  float* shared_weights;
  const element* input;
  const float* input_squares;  // [input_parts, square_stride], or null if the input is ready as it is
  element* sorted;             // null if each pair is its own tile
  const u32* live_rows;        // the own rows after these are padding
  u32 first_row, rows, first_own_row, own_rows;
  u32 logit_stride, input_parts, square_stride;
  u32 most_tiles, tile_tokens, box_tokens;
  float epsilon, scale;
};

// What is left of the norm. The whole warp must call it.
DEVICE float input_scale(const Arguments& a, u32 token) {
  if (!a.input_squares) return 1.0f;
  float squares = 0.0f;
#pragma unroll 4
  for (u32 part = threadIdx.x % 32; part < a.input_parts; part += 32) squares += __ldcg(a.input_squares + part * a.square_stride + token);
  return rsqrtf(warp_reduce(squares, Sum()) / HIDDEN + a.epsilon);
}

// Keeps the order of scores, and is never 0, which marks an expert that cannot be chosen. A NaN comes last.
DEVICE u32 key_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return score != score ? 1 : bits ^ (int(bits) >> 31 | 0x80000000u);
}

DEVICE float score_of(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000u)); }

// Lane l has the keys of experts l, l + 32, and so on.
struct Keys {
  u32 of[PER_LANE];

  // Removes the best, and returns its key and its expert.
  DEVICE uint2 take_best() {
    u32 best = 0, expert = ~0u;
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i)
      if (of[i] > best) best = of[i], expert = i * 32 + threadIdx.x % 32;
    const u32 top = __reduce_max_sync(WHOLE_WARP, best), winner = __reduce_min_sync(WHOLE_WARP, best == top ? expert : ~0u);
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i)
      if (i * 32 + threadIdx.x % 32 == winner) of[i] = 0;
    return make_uint2(top, winner);
  }

  DEVICE void keep_best_groups() {
    const u32 lane = threadIdx.x % 32;
    const auto group_of = [&](u32 i) { return (i * 32 + lane) / (EXPERTS / GROUPS); };
    u32 own = 0, better = 0;
#pragma unroll
    for (u32 group = 0; group < GROUPS; ++group) {
      Keys members;
#pragma unroll
      for (u32 i = 0; i < PER_LANE; ++i) members.of[i] = group_of(i) == group ? of[i] : 0;
      float sum = 0.0f;
#pragma unroll
      for (u32 i = 0; i < JUDGED_BY; ++i) sum += score_of(members.take_best().x);
      if (lane == group) own = key_of(sum);
    }
#pragma unroll
    for (u32 group = 0; group < GROUPS; ++group) {
      const u32 other = __shfl_sync(WHOLE_WARP, own, group);
      better += other > own || (other == own && group < lane);
    }
    const u64 kept = __ballot_sync(WHOLE_WARP, better < KEPT_GROUPS);
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i)
      if (!(kept >> min(group_of(i), 32u) & 1)) of[i] = 0;
  }
};

// A warp for each token.
extern "C" __global__ void __launch_bounds__(128) route(const Arguments a) {
  __shared__ Held held[EXPERTS];
  __shared__ float all_scores[4][PER_LANE * 32];
  let_next_kernel_start();
  const u32 lane = threadIdx.x % 32, token = blockIdx.x * 4 + threadIdx.x / 32, row = a.first_row + token;
  for (u32 expert = threadIdx.x; expert < EXPERTS; expert += 128) held[expert] = a.held[expert];
  float bias[PER_LANE], scores[PER_LANE], peak = -INFINITE, total = 0.0f;
#pragma unroll
  for (u32 i = 0; i < PER_LANE; ++i) bias[i] = a.bias && i * 32 + lane < EXPERTS ? a.bias[i * 32 + lane] : 0.0f;
  const bool counted = row - a.first_own_row < *a.live_rows, padding = !counted && row - a.first_own_row < a.own_rows;
  __syncthreads();
  await_inputs();
  if (token >= a.rows) return;

  const float* logits = a.logits + u64(token) * a.logit_stride;
#pragma unroll
  for (u32 i = 0; i < PER_LANE; ++i) scores[i] = i * 32 + lane < EXPERTS ? __ldcg(logits + i * 32 + lane) : -INFINITE;
  const float scale = input_scale(a, token);
  if (SHARED_GATE && lane == 0) a.shared_weights[row] = sigmoid(__ldcg(logits + EXPERTS));
  if (!SIGMOID) {
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i) peak = fmaxf(peak, scores[i]);
    peak = score_of(__reduce_max_sync(WHOLE_WARP, key_of(peak)));
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i) total += __expf(scores[i] - peak);
    total = __fdividef(1.0f, warp_reduce(total, Sum()));
  }
  Keys keys;
#pragma unroll
  for (u32 i = 0; i < PER_LANE; ++i) {
    const float score = SIGMOID ? sigmoid(scores[i]) : __expf(scores[i] - peak) * total;
    all_scores[threadIdx.x / 32][i * 32 + lane] = score;
    // Logits still tell apart scores that round to the same number.
    keys.of[i] = i * 32 + lane < EXPERTS ? key_of(a.bias || GROUPS > 1 ? score + bias[i] : scores[i]) : 0;
  }
  if (GROUPS > 1) keys.keep_best_groups();
  u32 expert = 0;
#pragma unroll
  for (u32 i = 0; i < CHOSEN; ++i) {
    const u32 winner = keys.take_best().y;
    if (lane == i) expert = winner;
  }
  __syncwarp();
  float weight = lane < CHOSEN ? all_scores[threadIdx.x / 32][expert] : 0.0f;
  if (RENORMALISE) weight /= warp_reduce(weight, Sum()) + 1e-20f;
  weight *= a.scale;
  if (lane >= CHOSEN) return;

  const Held place = held[expert];
  const bool served = !padding && place.slot >= 0 && (row + expert) % place.copies == place.copy;
  const u32 index = token * CHOSEN + lane;
  Pair pair{served ? int(expert) : -1, index, WEIGH_INPUT ? 1.0f : weight, WEIGH_INPUT ? scale * weight : scale};
  if (!a.sorted) a.tiles[index] = Tile{u32(place.slot), index, served, true, pair.input_scale};
  if (counted) atomicAdd(a.counts + expert * SPACING, 1);
  if (row == 0 && lane == 0) atomicAdd(a.counts + EXPERTS * SPACING, 1);
  // A lone token's experts are all different, which spares it the wait for a counter.
  const u32 before = served && (a.sorted || a.rows > 1) ? atomicAdd(a.sizes + expert * SPACING, 1) : 0;
  if (served && before == 0) atomicAdd(a.counts + (EXPERTS + 1) * SPACING, 1);
  if (a.sorted) pair.row = before;
  a.pairs[index] = pair;
}

DEVICE u32 sum_of_earlier_lanes(u32 own) {
  u32 sum = own;
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(WHOLE_WARP, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += other;
  }
  return sum - own;
}

// By one warp, in which lane l has the sizes of PER_LANE consecutive experts. An expert's tiles are about equal, in
// whole boxes.
DEVICE void list_tiles(const Arguments& a, const u32 (&sizes)[PER_LANE], u32 row) {
  const auto tiles_for = [&](u32 size) { return (size + a.tile_tokens - 1) / a.tile_tokens; };
  u32 own = 0, slots[PER_LANE];
#pragma unroll
  for (u32 i = 0; i < PER_LANE; ++i) own += tiles_for(sizes[i]), slots[i] = sizes[i] ? a.held[threadIdx.x * PER_LANE + i].slot : 0;
  u32 index = sum_of_earlier_lanes(own);
#pragma unroll
  for (u32 i = 0; i < PER_LANE; ++i) {
    const u32 tiles = tiles_for(sizes[i]), boxes = (sizes[i] + a.box_tokens - 1) / a.box_tokens;
    for (u32 tile = 0, start = 0; tile < tiles; ++tile) {
      const u32 end = min(sizes[i], boxes * (tile + 1) / tiles * a.box_tokens);
      a.tiles[index++] = Tile{slots[i], row + start, u16(end - start), tiles == 1, 1.0f};
      start = end;
    }
    row += sizes[i];
  }
  for (index = __shfl_sync(WHOLE_WARP, index, 31) + threadIdx.x; index < a.most_tiles; index += 32) a.tiles[index] = Tile{};
}

// Block 0 lists the tiles, and each other block copies a token to the rows of its pairs.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) gather(const Arguments a) {
  __shared__ u32 starts[PER_LANE * 32];
  __shared__ Pair pairs[CHOSEN];
  let_next_kernel_start();
  await_inputs();
  const u32 token = blockIdx.x ? blockIdx.x - 1 : 0;
  const element* from = a.input + u64(token) * STRIDE;
  auto values = Packed<8>::load(from + min(threadIdx.x * 8, STRIDE - 8));
  if (threadIdx.x < 32) {
    Pair pair = a.pairs[token * CHOSEN + threadIdx.x % CHOSEN];
    u32 sizes[PER_LANE], own = 0;
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i) own += sizes[i] = threadIdx.x * PER_LANE + i < EXPERTS ? __ldcg(a.sizes + (threadIdx.x * PER_LANE + i) * SPACING) : 0;
    u32 row = sum_of_earlier_lanes(own);
    if (blockIdx.x == 0) return list_tiles(a, sizes, row);
#pragma unroll
    for (u32 i = 0; i < PER_LANE; ++i) starts[threadIdx.x * PER_LANE + i] = row, row += sizes[i];
    __syncwarp();
    if (pair.expert >= 0) pair.row += starts[pair.expert];
    if (threadIdx.x < CHOSEN) a.pairs[token * CHOSEN + threadIdx.x] = pairs[threadIdx.x] = pair;
  }
  if (blockIdx.x == 0) return;
  __syncthreads();
  for (u32 column = threadIdx.x * 8; column < STRIDE; column += ROW_THREADS * 8) {
    if (column >= ROW_THREADS * 8) values = Packed<8>::load(from + column);
#pragma unroll
    for (u32 i = 0; i < CHOSEN; ++i)
      if (pairs[i].expert >= 0)
        values.store_each(a.sorted + u64(pairs[i].row) * STRIDE + column, [&](float x, int) { return x * pairs[i].input_scale; });
  }
}

// Copies each token to `sorted` with its norm complete, for other ranks.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) complete_norm(const Arguments a) {
  await_inputs();
  const float scale = input_scale(a, blockIdx.x);
  for (u64 at = u64(blockIdx.x) * STRIDE + threadIdx.x * 8; at < u64(blockIdx.x + 1) * STRIDE; at += ROW_THREADS * 8)
    Packed<8>::load(a.input + at).store_each(a.sorted + at, [&](float x, int) { return x * scale; });
}

struct CombineArguments {
  const element* results;
  const Pair* pairs;  // null if the results are `parts` sums of each row, one part after the other
  u32* sizes;
  const element* shared;        // null without a shared expert
  const float* shared_weights;  // null if it has no gate
  element* out;
  const element* next_weight;  // null if no norm follows
  element* next_normed;
  u32 parts, adds;
  float epsilon;
};

// A block for each token.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) combine(const CombineArguments a) {
  constexpr u32 PASSES = (STRIDE + ROW_THREADS * 8 - 1) / (ROW_THREADS * 8);
  let_next_kernel_start();
  const u64 row = u64(blockIdx.x) * STRIDE;
  // The gated product waited for the pairs before anything after it could start.
  uint4 pairs[CHOSEN];
#pragma unroll
  for (u32 i = 0; i < CHOSEN; ++i) pairs[i] = a.pairs ? __ldcg(reinterpret_cast<const uint4*>(a.pairs) + blockIdx.x * CHOSEN + i) : make_uint4(~0u, 0, 0, 0);
  const auto column_in = [](u32 pass) { return (pass * ROW_THREADS + threadIdx.x) * 8; };
  Packed<8> next_weight[PASSES] = {};
#pragma unroll
  for (u32 pass = 0; pass < PASSES; ++pass)
    if (a.next_weight && column_in(pass) < STRIDE) next_weight[pass] = Packed<8>::load(a.next_weight + column_in(pass));
  await_inputs();
  for (u32 expert = threadIdx.x; blockIdx.x == 0 && expert < EXPERTS; expert += ROW_THREADS) a.sizes[expert * SPACING] = 0;

  float sums[PASSES][8] = {}, squares = 0.0f;
#pragma unroll
  for (u32 pass = 0; pass < PASSES; ++pass) {
    const u32 column = column_in(pass);
    if (column >= STRIDE) break;
    const auto load_if = [&](bool wanted, const element* from) { return wanted ? Packed<8>::load(from + column) : Packed<8>{}; };
    const auto add = [&](const Packed<8>& values, float weight) {
#pragma unroll
      for (u32 j = 0; j < 8; ++j) sums[pass][j] += values[j] * weight;
    };
    Packed<8> results[CHOSEN];
#pragma unroll
    for (u32 i = 0; i < CHOSEN; ++i) results[i] = load_if(int(pairs[i].x) >= 0, a.results + u64(pairs[i].y) * STRIDE);
    const auto old = load_if(a.adds, a.out + row), shared = load_if(a.shared, a.shared + row);
#pragma unroll
    for (u32 i = 0; i < CHOSEN; ++i) add(results[i], int(pairs[i].x) >= 0 ? __uint_as_float(pairs[i].z) : 0.0f);
    for (u32 part = 0; part < a.parts; ++part) add(load_if(true, a.results + u64(part) * gridDim.x * STRIDE + row), 1.0f);
    add(shared, a.shared_weights ? a.shared_weights[blockIdx.x] : 1.0f);
    add(old, 1.0f);
    Packed<8>::store(a.out + row + column, sums[pass]);
#pragma unroll
    for (u32 j = 0; j < 8; ++j) squares += sums[pass][j] * sums[pass][j];
  }
  if (!a.next_weight) return;
  const float scale = rsqrtf(block_reduce(squares, Sum(), 0.0f) / HIDDEN + a.epsilon);
#pragma unroll
  for (u32 pass = 0; pass < PASSES; ++pass)
    if (column_in(pass) < STRIDE)
      next_weight[pass].store_each(a.next_normed + row + column_in(pass), [&](float weight, int j) { return sums[pass][j] * scale * weight; });
}
