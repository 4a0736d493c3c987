// Caches latents, and attends to them with the instructions that Ampere and later have.
//
// A *team* of four warps takes 16 query rows, which are 16 heads of a decoding token, or 16 tokens of one head. Each warp
// scores a quarter of the columns and, once they have added their scores up, sums a quarter of the latent. A block's teams
// share each page that it reads. Bound by reading pages at up to 32 heads, and by shared memory beyond that.
#include "latent.cuh"

constexpr int STAGES = 4, PROMPT_TEAMS = 4, PAGE_BYTES = FP8_CACHE ? TILE_BYTES / 2 : TILE_BYTES;

// Caches a token, and rotates its queries in place.
DEVICE void store(const Arguments& a, int row, int position, int first_page) {
  char* page = a.pool + u64(a.pages[first_page + position / PAGE_TOKENS]) * PAGE_BYTES;
  const auto cache = [&](int column, float value) {
    const u32 run = tile_offset(position % PAGE_TOKENS, column / 8);
    if (FP8_CACHE) page[run / 2 + (column & 4) + column % 2 * 2 + column / 2 % 2] = to_fp8(value * (1.0f / a.cache_scale));
    else *reinterpret_cast<element*>(page + run + column % 8 * 2) = narrow(finite(value));
  };
  const element* from = a.compressed + u64(row) * (LATENT + ROPE);
  float squares = 0.0f;
  for (int i = threadIdx.x; i < LATENT; i += blockDim.x) squares += widen(from[i]) * widen(from[i]);
  const float scale = rsqrtf(block_reduce(squares, Sum(), 0.0f) / LATENT + a.epsilon);
  for (int i = threadIdx.x; i < LATENT; i += blockDim.x) cache(i, widen(from[i]) * scale * widen(a.norm[i]));
  // The key is turned as one more head.
  for (int i = threadIdx.x; i < (HEADS + 1) * (ROPE / 2); i += blockDim.x) {
    const int head = i / (ROPE / 2), low = i % (ROPE / 2), high = low + ROPE / 2;
    element* query = a.queries + (u64(row) * HEADS + head) * QUERY_SIZE + KEY;
    const element* values = head < HEADS ? query : from + LATENT;
    const float2 turn = a.rope[u64(position) * (ROPE / 2) + low];
    const float x = widen(values[low]), y = widen(values[high]), turned_x = x * turn.x - y * turn.y, turned_y = y * turn.x + x * turn.y;
    if (head < HEADS) query[low] = narrow(turned_x), query[high] = narrow(turned_y);
    else cache(LATENT_PADDED + low, turned_x), cache(LATENT_PADDED + high, turned_y);
  }
}

extern "C" __global__ void store_decoded(const Arguments a) {
  const DecodeItem item = a.items[blockIdx.x];
  await_inputs();
  if (item.position >= 0 && item.share == 0) store(a, item.row, item.position, item.first_page);
}

extern "C" __global__ void store_prompt(const Arguments a) {
  const PromptTile tile = a.tiles[blockIdx.y];
  await_inputs();
  if (int(blockIdx.x) < tile.rows) store(a, tile.row + blockIdx.x, tile.position + blockIdx.x, tile.first_page);
}

// One of the two query rows that a lane has a part of.
struct Query {
  int row, head, position;
  bool present;
};

template <int TEAMS>
struct Team {
  static constexpr int STEPS = PADDED / 64, RUNS = LATENT_PADDED / 64;
  Softmax softmax;
  float out[8 * RUNS] = {};

  DEVICE static int quarter() { return threadIdx.x / 32 % 4; }
  DEVICE static int out_column(int i) { return quarter() * RUNS * 16 + column_of(i); }

  DEVICE static u32 query_pair(const Arguments& a, const Query& query, int column) {
    const u64 head = u64(query.row) * HEADS + query.head;
    const int turned = column - LATENT_PADDED;
    if (!query.present || (turned < 0 ? column >= LATENT : turned >= ROPE)) return 0;
    return *reinterpret_cast<const u32*>(turned < 0 ? a.absorbed + head * LATENT + column : a.queries + head * QUERY_SIZE + KEY + turned);
  }

  DEVICE void attend(const Arguments& a, const Query (&queries)[2], const u32* pages, int first, int end) {
    extern __shared__ __align__(16) char memory[];
    __shared__ float4 quarters[4 * TEAMS][2][32];
    const u32 lane = threadIdx.x % 32, team = threadIdx.x / 128;
    // FP8 pages leave half of the memory, for two widened ones.
    const auto fetched = [&](int page) { return memory + u32(page) % STAGES * PAGE_BYTES; };
    const auto widened = [&](int page) { return FP8_CACHE ? memory + STAGES * PAGE_BYTES + page % 2 * TILE_BYTES : fetched(page); };
    const auto stage_of = [&](int page) { return shared_address(widened(page)); };
    const auto page_id = [&](int page) { return page < end ? pages[page] : 0u; };
    const auto fetch = [&](int page, u32 id) {
      for (int i = threadIdx.x * 16; page < end && i < PAGE_BYTES; i += TEAMS * 128 * 16) copy_async(shared_address(fetched(page)) + i, a.pool + u64(id) * PAGE_BYTES + i);
      commit_copies();
    };
#pragma unroll
    for (int ahead = 0; ahead + 1 < STAGES; ++ahead) fetch(first + ahead, page_id(first + ahead));
    u32 query[STEPS][4], coming = page_id(first + STAGES - 1);
#pragma unroll
    for (int k = 0; k < STEPS; ++k)
#pragma unroll
      for (int i = 0; i < 4; ++i) query[k][i] = query_pair(a, queries[i % 2], (quarter() * STEPS + k) * 16 + i / 2 * 8 + lane % 4 * 2);

    for (int page = first; page < end; ++page) {
      await_copies<STAGES - 2>();
      for (int i = threadIdx.x * 16; FP8_CACHE && i < PAGE_BYTES; i += TEAMS * 128 * 16) {
        const uint4 bytes = *reinterpret_cast<const uint4*>(fetched(page) + i);
        uint4* to = reinterpret_cast<uint4*>(widened(page) + 2 * i);
        to[0] = make_uint4(from_fp8(bytes.x << 8), from_fp8(bytes.x), from_fp8(bytes.y << 8), from_fp8(bytes.y));
        to[1] = make_uint4(from_fp8(bytes.z << 8), from_fp8(bytes.z), from_fp8(bytes.w << 8), from_fp8(bytes.w));
      }
      __syncthreads();
      fetch(page + STAGES - 1, coming);
      coming = page_id(page + STAGES);
      float scores[8] = {};
      u32 loaded[4], weights[4];
#pragma unroll
      for (int k = 0; k < STEPS; ++k) {
        load_fragments(loaded, stage_of(page) + tile_offset(lane % 8 + lane / 16 * 8, 2 * (quarter() * STEPS + k) + lane / 8 % 2));
        multiply(scores, query[k], loaded);
      }
#pragma unroll
      for (int i = 0; i < 8; i += 4) quarters[threadIdx.x / 32][i / 4][lane] = make_float4(scores[i], scores[i + 1], scores[i + 2], scores[i + 3]);
      sync_threads(1 + team, 128);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        scores[i] = scores[i + 1] = scores[i + 2] = scores[i + 3] = 0.0f;
#pragma unroll
        for (int warp = 0; warp < 4; ++warp) {
          const float4 part = quarters[4 * team + warp][i / 4][lane];
          scores[i] += part.x, scores[i + 1] += part.y, scores[i + 2] += part.z, scores[i + 3] += part.w;
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (page * PAGE_TOKENS + column_of(i) > queries[half_of(i)].position) scores[i] = -INFINITE;
      softmax.absorb(scores, a.scale_log2);
      softmax.rescale(out);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        load_transposed_fragments(loaded, stage_of(page) + tile_offset(lane % 16, 2 * (quarter() * RUNS + run) + lane / 16));
        multiply(out + 8 * run, weights, loaded);
      }
    }
  }

  // To `partials`, which is [head, PARTIAL], or finished if that is null.
  DEVICE void write(const Arguments& a, const Query (&queries)[2], float* partials) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce<4>(softmax.total[half], Sum()) / a.cache_scale, inverse = __fdividef(1.0f, total);
      if (!queries[half].present) continue;
      float* partial = partials + queries[half].head * PARTIAL;
      element* finished = a.absorbed + (u64(queries[half].row) * HEADS + queries[half].head) * LATENT;
#pragma unroll
      for (int i = 2 * half; i < 8 * RUNS; i += 4) {
        if (out_column(i) >= LATENT) continue;
        if (partials) *reinterpret_cast<float2*>(partial + out_column(i)) = make_float2(out[i], out[i + 1]);
        else *reinterpret_cast<u32*>(finished + out_column(i)) = pack(out[i] * inverse, out[i + 1] * inverse);
      }
      if (partials && quarter() == 0 && threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(partial + LATENT) = make_float2(softmax.peak[half], total);
    }
  }
};

// The grid is (runs of heads, item).
extern "C" __global__ void __launch_bounds__(128 * DECODE_TEAMS) attend_decoded(const Arguments a) {
  const DecodeItem item = a.items[blockIdx.y];
  await_inputs();
  if (item.position < 0) return;
  const int head = (blockIdx.x * DECODE_TEAMS + threadIdx.x / 128) * 16 + threadIdx.x % 32 / 4, pages = item.position / PAGE_TOKENS + 1;
  const Query queries[2] = {{item.row, head, item.position, head < HEADS}, {item.row, head + 8, item.position, head + 8 < HEADS}};
  Team<DECODE_TEAMS> team;
  team.attend(a, queries, a.pages + item.first_page, pages * item.share / item.shares, pages * (item.share + 1) / item.shares);
  team.write(a, queries, item.shares > 1 ? a.partials + u64(blockIdx.y) * HEADS * PARTIAL : nullptr);
}

// The grid is (head, item).
extern "C" __global__ void merge_shares(const Arguments a) {
  const DecodeItem item = a.items[blockIdx.y];
  await_inputs();
  if (item.position < 0 || item.shares == 1 || item.share != 0) return;
  for (int column = threadIdx.x * 4; column < LATENT; column += blockDim.x * 4) {
    Merged merged;
#pragma unroll 8
    for (int share = 0; share < item.shares; ++share) {
      const float* partial = a.partials + (u64(blockIdx.y + share) * HEADS + blockIdx.x) * PARTIAL;
      merged.add(*reinterpret_cast<const float4*>(partial + column), *reinterpret_cast<const float2*>(partial + LATENT));
    }
    merged.write(a.absorbed + (u64(item.row) * HEADS + blockIdx.x) * LATENT + column);
  }
}

// The grid is (runs of heads, run of 16 tokens, tile).
extern "C" __global__ void __launch_bounds__(128 * PROMPT_TEAMS) attend_prompt(const Arguments a) {
  const PromptTile tile = a.tiles[blockIdx.z];
  await_inputs();
  const int first = blockIdx.y * 16, head = blockIdx.x * PROMPT_TEAMS + threadIdx.x / 128;
  if (first >= tile.rows) return;
  const auto query = [&](int token) { return Query{tile.row + token, head, tile.position + token, head < HEADS && token < tile.rows}; };
  const Query queries[2] = {query(first + threadIdx.x % 32 / 4), query(first + threadIdx.x % 32 / 4 + 8)};
  Team<PROMPT_TEAMS> team;
  team.attend(a, queries, a.pages + tile.first_page, 0, (tile.position + min(first + 16, tile.rows) - 1) / PAGE_TOKENS + 1);
  team.write(a, queries, nullptr);
}
