// What the attention kernels share: the KV layout, rope and masks.
// Compiled for one HEAD_SIZE, QUERY_HEADS, KV_HEADS, REACH, ROPE_SIZE, GATED and FP8_CACHE.
//
// A pool is [page, kv head, keys then values, 16 tokens, PADDED]. In FP8 the last two are [run of 16 elements, 16 tokens,
// 16 bytes], with a run's first 8 elements in its even bytes: `ldmatrix` then yields whole operands, transposed or not.
#pragma once
constexpr int PADDED = (HEAD_SIZE + 63) / 64 * 64;
#include "paged.cuh"

constexpr int GROUP = QUERY_HEADS / KV_HEADS;
constexpr int CACHED_BYTES = FP8_CACHE ? TILE_BYTES / 2 : TILE_BYTES, PAGE_BYTES = 2 * CACHED_BYTES;
constexpr int OUT_STRIDE = QUERY_HEADS * HEAD_SIZE, GATES = OUT_STRIDE + 2 * KV_HEADS * HEAD_SIZE;

// The last two are not causal: the position of an item or a tile is its last key, and `windows` says how many keys it
// sees. CROSS has only queries in a row, and in SHEET a row's number is also that of its key.
enum Reach { WINDOW, CHUNK, SPARSE_BLOCKS, CROSS, SHEET };
constexpr bool CAUSAL = REACH < CROSS;
constexpr int QKV_STRIDE = REACH == CROSS ? OUT_STRIDE : GATES + GATED * OUT_STRIDE;

struct Arguments {
  element* qkv;
  char* pool;
  element* out;
  const float2* rope;         // null in a layer without rope
  const uint4* places;        // each row's, on rope's three axes
  const int* windows;
  const element* query_norm;  // each may be null
  const element* key_norm;
  const u32* pages;
  const DecodeItem* items;
  const PromptTile* tiles;
  float* partials;
  u32* arrivals;
  u64 on_second_axis[2], on_third_axis[2];  // a bit for each of rope's pairs
  float scale_log2, query_epsilon, key_epsilon, sharpening;
  float key_scale, value_scale;  // what an FP8 level stands for; `scale_log2` includes the first
  int window, tile_count;  // `window` is also a chunk's length
  u32 last_place, sharpening_period;
  u32 block_tokens, local_blocks, block_stride, head_step, first_head;
};

DEVICE char* page_of(const Arguments& a, u32 page, u32 kv_head) { return a.pool + (u64(page) * KV_HEADS + kv_head) * PAGE_BYTES; }

DEVICE int window_of(const Arguments& a, int row) { return CAUSAL ? a.window : a.windows[row]; }
DEVICE int position_in(const PromptTile& tile, int row) { return tile.position + (CAUSAL ? row : 0); }
DEVICE int first_visible(int window, int position) { return REACH == CHUNK ? position / window * window : max(0, position - window + 1); }

// A warp holds one head: each lane has two neighbours, and the partners that rope turns them with. The elements that
// rope leaves alone are paired up in the same way.
constexpr int HEAD_ROUNDS = (HEAD_SIZE + 127) / 128;

DEVICE int low_element(int pair) { return pair < ROPE_SIZE / 2 ? pair : pair + ROPE_SIZE / 2; }
DEVICE int high_element(int pair) { return pair + (pair < ROPE_SIZE / 2 || ROPE_SIZE == HEAD_SIZE ? ROPE_SIZE : HEAD_SIZE) / 2; }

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
  float query_factor = 1.0f;

  Angles() = default;

  DEVICE Angles(const Arguments& a, int row, int position) {
    const uint4 place = a.rope ? a.places[row] : uint4{};
    each_pair([&](int round, int index) {
      const auto turn = [&](int pair) {
        if (!a.rope || pair >= ROPE_SIZE / 2) return make_float2(1, 0);
        const u32 at = a.on_second_axis[round] >> pair % 64 & 1 ? place.y : a.on_third_axis[round] >> pair % 64 & 1 ? place.z : place.x;
        return a.rope[u64(min(at, a.last_place)) * (ROPE_SIZE / 2) + pair];
      };
      const float2 first = turn(index), second = turn(index + 1);
      cos_sin[round] = make_float4(first.x, first.y, second.x, second.y);
    });
    if (a.sharpening_period) query_factor += a.sharpening * __logf(1 + (position + 1) / a.sharpening_period);
  }
};

struct Head {
  u32 low[HEAD_ROUNDS] = {}, high[HEAD_ROUNDS] = {};

  DEVICE void load(const element* from) {
    each_pair([&](int round, int index) {
      low[round] = *reinterpret_cast<const u32*>(from + low_element(index));
      high[round] = *reinterpret_cast<const u32*>(from + high_element(index));
    });
  }

  DEVICE void normalise_and_rotate(const element* norm, float epsilon, const Angles& angles, float factor = 1.0f) {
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
      x.x *= factor, x.y *= factor, y.x *= factor, y.y *= factor;
      const float4 turn = angles.cos_sin[round];
      low[round] = pack(x.x * turn.x - y.x * turn.y, x.y * turn.z - y.y * turn.w);
      high[round] = pack(y.x * turn.x + x.x * turn.y, y.y * turn.z + x.y * turn.w);
    });
  }

  DEVICE void make_finite() {
    each_pair([&](int round, int) {
      const float2 x = unpack(low[round]), y = unpack(high[round]);
      low[round] = pack(finite(x.x), finite(x.y)), high[round] = pack(finite(y.x), finite(y.y));
    });
  }

  template <class Address>
  DEVICE void store(Address address_of) const {
    each_pair([&](int round, int index) {
      *reinterpret_cast<u32*>(address_of(low_element(index))) = low[round];
      *reinterpret_cast<u32*>(address_of(high_element(index))) = high[round];
    });
  }

  DEVICE void store_in_tile(char* tile, u32 row) const {
    store([&](int index) { return tile + tile_offset(row, index / 8) + index % 8 * 2; });
  }

  // As a key or a value of a page.
  DEVICE void cache(const Arguments& a, char* page, u32 row, bool is_value) const {
    char* tile = page + is_value * CACHED_BYTES;
    if (!FP8_CACHE) return store_in_tile(tile, row);
    const float inverse = 1.0f / (is_value ? a.value_scale : a.key_scale);
    const auto put = [&](int index, u32 pair) {
      char* to = tile + index / 16 * 256 + row * 16 + index % 8 * 2 + index / 8 % 2;
      to[0] = to_fp8(unpack(pair).x * inverse), to[2] = to_fp8(unpack(pair).y * inverse);
    };
    each_pair([&](int round, int index) { put(low_element(index), low[round]), put(high_element(index), high[round]); });
  }
};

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

// The two query rows that a lane has scores for.
struct QueryRows {
  int positions[2], heads[2], window;
};

template <int N>
DEVICE void mask(const Arguments& a, float (&scores)[N], int first_key, const QueryRows& rows) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int position = rows.positions[half_of(i)], key = first_key + column_of(i);
    bool seen = u32(position - key) < u32(REACH == CHUNK ? position % rows.window + 1 : rows.window);
    if (REACH == SPARSE_BLOCKS) {
      const u32 block = key / a.block_tokens, shift = (a.first_head + rows.heads[half_of(i)]) * a.head_step + 1;
      seen = seen && (position / a.block_tokens - block < a.local_blocks || (block + shift) % a.block_stride == 0);
    }
    if (!seen) scores[i] = -INFINITE;
  }
}

// What multiplies two neighbouring outputs.
DEVICE float2 gates_at(const Arguments& a, int row, int column) {
  const float scale = FP8_CACHE ? a.value_scale : 1.0f;
  if (!GATED) return make_float2(scale, scale);
  const float2 gates = unpack(__ldg(reinterpret_cast<const u32*>(a.qkv + u64(row) * QKV_STRIDE + GATES + column)));
  return make_float2(scale * sigmoid(gates.x), scale * sigmoid(gates.y));
}

DEVICE void write_rows(const Arguments& a, const PromptTile& tile, int head, const Softmax& softmax, const float (&out)[PADDED / 2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    const float inverse = __fdividef(1.0f, warp_reduce<4>(softmax.total[half], Sum()));
    element* to = a.out + u64(tile.row + row) * OUT_STRIDE + head * HEAD_SIZE;
#pragma unroll
    for (int i = 2 * half; i < HEAD_SIZE / 2; i += 4) {
      const float2 gate = gates_at(a, tile.row + min(row, tile.rows - 1), head * HEAD_SIZE + column_of(i));
      if (row < tile.rows) *reinterpret_cast<u32*>(to + column_of(i)) = pack(out[i] * inverse * gate.x, out[i + 1] * inverse * gate.y);
    }
  }
}
