// Low-rank updates of a projection, for tiles of 16 token rows that share an adapter. `narrow_input` multiplies by the
// first matrices, 1,024 columns a block, and `widen_output` sums those parts and multiplies by the second. A few tokens
// are bound by the kernels' latency, so both fetch their weights while earlier kernels run; many, by memory bandwidth.
//
// The order of a product's terms is free, so each lane loads neighbouring ones straight into its operands.
#include "gate.cuh"
#include "warp_product.cuh"

constexpr u32 WARPS = 8, BLOCK_COLUMNS = 1024, WARP_OUTPUTS = 64, MAX_PARTS = 8, NO_ROW = 0xffffffffu;

// A negative slot stands for rows without an adapter. A tile of padding has no first row.
struct Tile {
  int slot;
  u32 rows[16];
};

struct Arguments {
  const Tile* tiles;
  const element* input;
  const float* input_squares;  // as in the streamed product
  const element* downs;        // [slot, part, rank, input_stride]
  const element* ups;          // [slot, row, rank]
  float* narrowed;             // [tile, split, 16, part, rank]
  const element* base;         // the projection without its updates; it may be `out`
  element* out;
  u32 columns, input_stride, base_stride, out_stride, input_parts, square_stride;
  u32 rank, parts, part_ends[MAX_PARTS];
  float epsilon, scale;
  Gate gate;

  DEVICE u32 splits() const { return (columns + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS; }
};

// The grid is (tile, run of 16 ranks over all parts, split).
extern "C" __global__ void __launch_bounds__(32 * WARPS) narrow_input(const __grid_constant__ Arguments a) {
  constexpr u32 ROUNDS = BLOCK_COLUMNS / WARPS / 32;
  __shared__ float sums[WARPS][16][17];
  let_next_kernel_start();
  const Tile& tile = a.tiles[blockIdx.x];
  if (tile.slot < 0) {
    if (blockIdx.x == 0) await_inputs();
    return;
  }
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, width = a.parts * a.rank;
  const auto load = [&](const element* row, u32 round) {
    const u32 column = blockIdx.z * BLOCK_COLUMNS + (warp * ROUNDS + round) * 32 + lane % 4 * 8;
    return row && column < a.input_stride ? Packed<8>::load(row + column) : Packed<8>{};
  };
  Packed<8> downs[ROUNDS][2], inputs[ROUNDS][2];
  const u32 rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]}, own_row = tile.rows[threadIdx.x / 16];
#pragma unroll
  for (u32 i = 0; i < 2 * ROUNDS; ++i)
    downs[i / 2][i % 2] = load(a.downs + (u64(tile.slot) * width + blockIdx.y * 16 + lane / 4 + i % 2 * 8) * a.input_stride, i / 2);
  await_inputs();
#pragma unroll
  for (u32 i = 0; i < 2 * ROUNDS; ++i) inputs[i / 2][i % 2] = load(rows[i % 2] == NO_ROW ? nullptr : a.input + u64(rows[i % 2]) * a.input_stride, i / 2);
  float squares = 0.0f, part[8] = {};
  for (u32 i = threadIdx.x % 16; i < a.input_parts && own_row != NO_ROW; i += 16) squares += __ldcg(a.input_squares + i * a.square_stride + own_row);
#pragma unroll
  for (u32 i = 0; i < 2 * ROUNDS; ++i) {
    const u32 k = i % 2 * 2;
    const auto &x = inputs[i / 2], &w = downs[i / 2];
    multiply(part, {x[0].pairs[k], x[1].pairs[k], x[0].pairs[k + 1], x[1].pairs[k + 1]}, {w[0].pairs[k], w[0].pairs[k + 1], w[1].pairs[k], w[1].pairs[k + 1]});
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[warp][lane / 4 + 8 * half_of(i)][column_of(i)] = part[i];
  __syncthreads();
  float sum = 0.0f;
#pragma unroll
  for (u32 other = 0; other < WARPS; ++other) sum += sums[other][threadIdx.x / 16][threadIdx.x % 16];
  squares = warp_reduce<16>(squares, Sum());
  if (a.input_squares) sum *= rsqrtf(squares / a.columns + a.epsilon);
  a.narrowed[((u64(blockIdx.x) * gridDim.z + blockIdx.z) * 16 + threadIdx.x / 16) * width + blockIdx.y * 16 + threadIdx.x % 16] = sum;
}

// A warp's updates to 64 of the projection's rows, from `first` on. A lane has 16 neighbouring ones, for two tokens.
struct Updates {
  u32 first, end;
  const element* ups;
  uint2 fetched[8];
  float sums[32] = {};

  DEVICE u32 row_of(int i) const { return first + threadIdx.x % 32 / 8 * 16 + 2 * i + threadIdx.x / 4 % 2; }

  DEVICE void fetch(const Arguments& a, u32 first_rank) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      fetched[i] = row_of(i) < end ? *reinterpret_cast<const uint2*>(ups + u64(row_of(i)) * a.rank + first_rank + threadIdx.x % 4 * 4) : uint2{};
  }

  DEVICE Updates(const Arguments& a, int slot, u32 first, u32 end) : first(first), end(slot < 0 ? 0 : end) {
    ups = a.ups + u64(max(slot, 0)) * a.part_ends[a.parts - 1] * a.rank;
    fetch(a, 0);
  }

  // `narrowed` is [16, part, rank].
  DEVICE void compute(const Arguments& a, const element* narrowed) {
    for (u32 first_rank = 0; first_rank < a.rank && first < end; first_rank += 16) {
      if (first_rank > 0) fetch(a, first_rank);
      for (u32 part = 0, start = 0; part < a.parts; start = a.part_ends[part++]) {
        if (a.part_ends[part] <= first || first + WARP_OUTPUTS <= start) continue;
        const element* own = narrowed + (threadIdx.x % 32 / 4 * a.parts + part) * a.rank + first_rank + threadIdx.x % 4 * 4;
        const uint2 low = *reinterpret_cast<const uint2*>(own), high = *reinterpret_cast<const uint2*>(own + 8 * a.parts * a.rank);
        const auto in_part = [&](int i) { return start <= row_of(i) && row_of(i) < a.part_ends[part] ? fetched[i] : uint2{}; };
#pragma unroll
        for (int i = 0; i < 8; i += 2) multiply(sums + 4 * i, {low.x, high.x, low.y, high.y}, {in_part(i).x, in_part(i).y, in_part(i + 1).x, in_part(i + 1).y});
      }
    }
  }

  DEVICE float of(int half, int output) const { return sums[output / 2 * 4 + half * 2 + output % 2]; }
};

// The grid is (tile, run of 512 outputs). If GATED, an output joins a row of each half of the projection.
template <bool GATED>
DEVICE void widen_output(const Arguments& a) {
  extern __shared__ __align__(16) element narrowed[];
  let_next_kernel_start();
  const Tile& tile = a.tiles[blockIdx.x];
  if (tile.rows[0] == NO_ROW || (!GATED && tile.slot < 0)) {
    if (blockIdx.x == 0) await_inputs();
    return;
  }
  const u32 outputs = a.part_ends[a.parts - 1] / (GATED ? 2 : 1), first = (blockIdx.y * WARPS + threadIdx.x / 32) * WARP_OUTPUTS;
  const u32 rows[2] = {tile.rows[threadIdx.x % 32 / 4], tile.rows[threadIdx.x % 32 / 4 + 8]}, size = 16 * a.parts * a.rank;
  Updates updates(a, tile.slot, first, outputs), up_updates(a, GATED ? tile.slot : -1, outputs + first, 2 * outputs);
  await_inputs();

  const auto column_in = [&](int i) { return first + threadIdx.x % 4 * 16 + i % 2 * 8; };
  const auto is_own = [&](int i) { return rows[i / 2] != NO_ROW && column_in(i) < outputs; };
  Packed<8> base[4], up_base[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!is_own(i)) continue;
    const element* from = a.base + u64(rows[i / 2]) * a.base_stride + column_in(i);
    base[i] = Packed<8>::load(from);
    if (GATED && outputs % 8 == 0) up_base[i] = Packed<8>::load(from + outputs);
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (GATED && outputs % 8 != 0 && column_in(i) + j < outputs) up_base[i].pairs[j / 2] |= u32(from[outputs + j]) << j % 2 * 16;
  }
  for (u32 i = threadIdx.x; i < size && tile.slot >= 0; i += 32 * WARPS) {
    float sum = 0.0f;
#pragma unroll 8
    for (u32 split = 0; split < a.splits(); ++split) sum += __ldcg(a.narrowed + (u64(blockIdx.x) * a.splits() + split) * size + i);
    narrowed[i] = narrow(sum);
  }
  __syncthreads();
  updates.compute(a, narrowed);
  if (GATED) up_updates.compute(a, narrowed);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!is_own(i)) continue;
    base[i].store_each(a.out + u64(rows[i / 2]) * a.out_stride + column_in(i), [&](float x, int j) {
      x += a.scale * updates.of(i / 2, i % 2 * 8 + j);
      if (column_in(i) + j >= outputs) return 0.0f;
      return GATED ? a.gate.join(x, up_base[i][j] + a.scale * up_updates.of(i / 2, i % 2 * 8 + j)) : x;
    });
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) add_updates(const __grid_constant__ Arguments a) { widen_output<false>(a); }
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) gate_updated(const __grid_constant__ Arguments a) { widen_output<true>(a); }
