// What the expert kernels share. A *pair* is a token and one expert that it chose; each pair that this rank serves
// has a row in the buffers between the kernels.
//
// A slot's gate and up rows are interleaved in runs of eight, which puts both results for an output in one thread.
#pragma once
#include "common.cuh"

// Consecutive pairs of one expert.
struct alignas(16) Tile {
  u32 slot, row;
  u16 tokens;  // 0: no work
  u16 alone;   // no other tile reads these weights
  float input_scale;
};

constexpr u32 TILE_ROWS = 128;

// A task is one tile times TILE_ROWS of its expert's weight rows.
struct ExpertProduct {
  const Tile* tiles;
  element* out;
  u32 most_tiles;
  u32 sorted;  // the first empty tile ends the list
  u32 pairs_an_input, slot_rows, columns, outputs, out_stride;

  // Calls visit(tile, first of the weight rows in the slot). Runs of BLOCKS blocks get the same tiles.
  template <u32 BLOCKS, class Visit>
  DEVICE void each_task(Visit visit) const {
    const u32 parts = (slot_rows + BLOCKS * TILE_ROWS - 1) / (BLOCKS * TILE_ROWS), step = gridDim.x / BLOCKS;
    const auto tile_of = [&](u32 task) {
      const uint4 raw = task / parts < most_tiles ? __ldcg(reinterpret_cast<const uint4*>(tiles + task / parts)) : make_uint4(0, 0, 0, 0);
      return Tile{raw.x, raw.y, u16(raw.z), u16(raw.z >> 16), __uint_as_float(raw.w)};
    };
    Tile next = tile_of(blockIdx.x / BLOCKS);
    for (u32 task = blockIdx.x / BLOCKS; task < most_tiles * parts; task += step) {
      const Tile tile = next;
      if (!tile.tokens && sorted) return;
      next = tile_of(task + step);
      if (tile.tokens) visit(tile, (task % parts * BLOCKS + blockIdx.x % BLOCKS) * TILE_ROWS);
    }
  }

  // A warp has 16 weight rows: value i of a lane is for row lane / 4 + 8 * (i / 2 % 2), and token
  // i / 4 * 8 + lane % 4 * 2 + i % 2.
  template <bool GATED, int N>
  DEVICE void write(const Tile& tile, u32 first_row, const float (&sums)[N]) const {
    const u32 lane = threadIdx.x % 32, output = (first_row + threadIdx.x / 32 * 16) / (GATED ? 2 : 1) + lane / 4;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 token = i / 4 * 8 + lane % 4 * 2 + i % 2, lower = i / 2 % 2;
      if (token >= tile.tokens || output + 8 * lower >= outputs || (GATED && lower)) continue;
      const float value = GATED ? silu(sums[i] * tile.input_scale) * sums[(i + 2) % N] * tile.input_scale : sums[i];
      out[u64(tile.row + token) * out_stride + output + 8 * lower] = narrow(value);
    }
  }
};
