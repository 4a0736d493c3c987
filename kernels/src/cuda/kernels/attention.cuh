// What the attention kernels share: the KV layout, rope, and the online softmax.
// Compiled for one HEAD_SIZE, QUERY_HEADS and KV_HEADS.
//
// A pool is [page, kv head, keys then values, 16 tokens, PADDED]. Each 16 x PADDED tile is stored already swizzled
// (see `tile_offset`), so a plain linear copy gives shared memory that `ldmatrix` and `wgmma` read without conflicts.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16;
constexpr int PADDED = (HEAD_SIZE + 63) / 64 * 64;
constexpr int GROUP = QUERY_HEADS / KV_HEADS;
constexpr int TILE_BYTES = PAGE_TOKENS * PADDED * 2, PAGE_BYTES = 2 * TILE_BYTES;
constexpr int QKV_STRIDE = (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE, OUT_STRIDE = QUERY_HEADS * HEAD_SIZE;
constexpr int PROMPT_ROWS = 128;

// One share of one decoding sequence's pages. A negative position is padding.
struct alignas(16) DecodeItem {
  int row, position, first_page;
  u16 share, shares;
};

// Up to PROMPT_ROWS consecutive tokens of one sequence.
struct alignas(16) PromptTile {
  int row, rows, position, first_page;
};

struct Arguments {
  element* qkv;
  char* pool;
  element* out;
  const float2* rope;
  const element* query_norm;  // null, or given together with key_norm
  const element* key_norm;
  const u32* pages;
  const DecodeItem* items;
  const PromptTile* tiles;
  float* partials;
  u32* arrivals;
  float scale_log2, query_epsilon, key_epsilon;
  int window, tile_count;
};

// Where elements 8 * chunk .. 8 * chunk + 8 of a row lie, in bytes.
DEVICE u32 tile_offset(u32 row, u32 chunk) {
  return row / 8 * (PADDED * 16) + chunk / 8 * 1024 + row % 8 * 128 + (chunk ^ row) % 8 * 16;
}

DEVICE char* page_of(const Arguments& a, u32 page, u32 kv_head) { return a.pool + (u64(page) * KV_HEADS + kv_head) * PAGE_BYTES; }

DEVICE int first_visible(const Arguments& a, int position) { return max(0, position - a.window + 1); }

// A warp holds one head: each lane has two neighbours from the low half, and their partners from the high half.
constexpr int HEAD_ROUNDS = (HEAD_SIZE + 127) / 128;

template <class Visit>
DEVICE void each_pair(Visit visit) {
#pragma unroll
  for (int round = 0; round < HEAD_ROUNDS; ++round) {
    const int index = round * 64 + threadIdx.x % 32 * 2;
    if (index < HEAD_SIZE / 2) visit(round, index);
  }
}

struct Angles {
  float4 cos_sin[HEAD_ROUNDS];

  DEVICE Angles(const Arguments& a, int position) {
    each_pair([&](int round, int index) {
      cos_sin[round] = *reinterpret_cast<const float4*>(a.rope + u64(position) * (HEAD_SIZE / 2) + index);
    });
  }
};

struct Head {
  u32 low[HEAD_ROUNDS] = {}, high[HEAD_ROUNDS] = {};

  DEVICE void load(const element* from) {
    each_pair([&](int round, int index) {
      low[round] = *reinterpret_cast<const u32*>(from + index);
      high[round] = *reinterpret_cast<const u32*>(from + HEAD_SIZE / 2 + index);
    });
  }

  DEVICE void normalise_and_rotate(const element* norm, float epsilon, const Angles& angles) {
    Head weight;
    float scale = 0.0f;
    if (norm) {
      weight.load(norm);
      each_pair([&](int round, int) {
        const float2 x = unpack(low[round]), y = unpack(high[round]);
        scale += x.x * x.x + x.y * x.y + y.x * y.x + y.y * y.y;
      });
      scale = rsqrtf(warp_reduce(scale, Sum()) / HEAD_SIZE + epsilon);
    }
    each_pair([&](int round, int) {
      float2 x = unpack(low[round]), y = unpack(high[round]);
      if (norm) {
        const float2 wx = unpack(weight.low[round]), wy = unpack(weight.high[round]);
        x.x *= scale * wx.x, x.y *= scale * wx.y, y.x *= scale * wy.x, y.y *= scale * wy.y;
      }
      const float4 turn = angles.cos_sin[round];
      low[round] = pack(x.x * turn.x - y.x * turn.y, x.y * turn.z - y.y * turn.w);
      high[round] = pack(y.x * turn.x + x.x * turn.y, y.y * turn.z + x.y * turn.w);
    });
  }

  // A masked value is multiplied by zero, so an overflow left in a page would reach the page's next owner.
  DEVICE void make_finite() {
    const auto finite = [](float x) { return fminf(fmaxf(x, -LARGEST_ELEMENT), LARGEST_ELEMENT); };
    each_pair([&](int round, int) {
      const float2 x = unpack(low[round]), y = unpack(high[round]);
      low[round] = pack(finite(x.x), finite(x.y)), high[round] = pack(finite(y.x), finite(y.y));
    });
  }

  template <class Address>
  DEVICE void store(Address address_of) const {
    each_pair([&](int round, int index) {
      *reinterpret_cast<u32*>(address_of(index)) = low[round];
      *reinterpret_cast<u32*>(address_of(HEAD_SIZE / 2 + index)) = high[round];
    });
  }

  DEVICE void store_in_tile(char* tile, u32 row) const {
    store([&](int index) { return tile + tile_offset(row, index / 8) + index % 8 * 2; });
  }
};

DEVICE void copy_async(u32 to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Each warp copies its own 16 rows of a prompt tile's queries, with zeros for what is not there.
DEVICE void copy_queries(const Arguments& a, const PromptTile& tile, int head, u32 to) {
#pragma unroll
  for (int i = threadIdx.x % 32; i < 16 * PADDED / 8; i += 32) {
    const int row = threadIdx.x / 32 * 16 + i / (PADDED / 8), chunk = i % (PADDED / 8);
    const bool present = row < tile.rows && chunk < HEAD_SIZE / 8;
    const element* from = a.qkv + u64(tile.row + row) * QKV_STRIDE + head * HEAD_SIZE + chunk * 8;
    copy_async(to + tile_offset(row, chunk), present ? from : a.qkv, present);
  }
  commit_copies();
}

// For 16 query rows a warp, in the tensor cores' accumulator layout: value i of a lane is in row
// lane / 4 + 8 * half_of(i) and column column_of(i).
DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <int N>
DEVICE void mask(float (&scores)[N], int first_key, const int (&positions)[2], int window) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (u32(positions[half_of(i)] - first_key - column_of(i)) >= u32(window)) scores[i] = -INFINITE;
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

  DEVICE void rescale(float (&out)[PADDED / 2]) const {
#pragma unroll
    for (int i = 0; i < PADDED / 2; ++i) out[i] *= decay[half_of(i)];
  }

  DEVICE void write(const Arguments& a, const PromptTile& tile, int head, const float (&out)[PADDED / 2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      const float inverse = __fdividef(1.0f, warp_reduce<4>(total[half], Sum()));
      element* to = a.out + u64(tile.row + row) * OUT_STRIDE + head * HEAD_SIZE;
#pragma unroll
      for (int i = 2 * half; i < HEAD_SIZE / 2; i += 4)
        if (row < tile.rows) *reinterpret_cast<u32*>(to + column_of(i)) = pack(out[i] * inverse, out[i + 1] * inverse);
    }
  }
};
