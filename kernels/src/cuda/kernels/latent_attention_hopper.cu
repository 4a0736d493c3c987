// `attend_decoded` and `attend_prompt` of `latent_attention.cu` on Hopper, for a cache in 16 bits. A block takes 64 queries,
// numbered by token and then by head, and four pages at a time. The first warpgroup scores them and hands the weights to
// the second, and each sums half of the latent. Bound by reading pages at up to 64 heads, and then by the tensor cores.
#include "hopper.cuh"
#include "latent.cuh"

constexpr int ROWS = 64, PAGES = 4, KEYS = PAGES * PAGE_TOKENS, STAGES = 2, HALF = LATENT_PADDED / 2;
constexpr u32 BLOCK_BYTES = PAGES * TILE_BYTES, GROUP_STRIDE = PADDED * 16;
constexpr u32 HANDED = 1, TAKEN = 2;

struct Memory {
  char queries[BLOCK_BYTES], keys[STAGES][BLOCK_BYTES];
  // From each thread of the first warpgroup to its counterpart.
  uint4 weights[PAGES][128];
  float2 decays[128];
};

// A block's queries, from number `first` on, among those of `tokens` tokens.
struct Task {
  int row, position, tokens, first;
  const u32* pages;
  int first_page, end_page;
  float* partials;  // [head, PARTIAL], or null if these pages are all
};

DEVICE void copy_queries(const Arguments& a, const Task& task, char* to) {
#pragma unroll 6
  for (int i = threadIdx.x; i < ROWS * PADDED / 8; i += 256) {
    const int own = i / (PADDED / 8), column = i % (PADDED / 8) * 8, turned = column - LATENT_PADDED;
    const u64 query = u64(task.row) * HEADS + task.first + own;
    const bool present = task.first + own < task.tokens * HEADS && (turned < 0 ? column < LATENT : turned < ROPE);
    const element* from = turned < 0 ? a.absorbed + query * LATENT + column : a.queries + query * QUERY_SIZE + KEY + turned;
    copy_async(shared_address(to) + tile_offset(own, column / 8), present ? from : a.queries, present);
  }
  commit_copies();
}

DEVICE void write_half(const Arguments& a, const Task& task, int group, const float (&out)[HALF / 2], float2 peaks, float2 totals) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = task.first + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    if (query >= task.tokens * HEADS) continue;
    const float total = half ? totals.y : totals.x, inverse = __fdividef(1.0f, total);
    float* partial = task.partials + query * PARTIAL;
    element* finished = a.absorbed + (u64(task.row) * HEADS + query) * LATENT;
#pragma unroll
    for (int i = 2 * half; i < HALF / 2; i += 4) {
      const int column = group * HALF + column_of(i);
      if (column >= LATENT) continue;
      if (task.partials) *reinterpret_cast<float2*>(partial + column) = make_float2(out[i], out[i + 1]);
      else *reinterpret_cast<u32*>(finished + column) = pack(out[i] * inverse, out[i + 1] * inverse);
    }
    if (task.partials && group == 0 && threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(partial + LATENT) = make_float2(half ? peaks.y : peaks.x, total);
  }
}

DEVICE void attend(const Arguments& a, const Task& task) {
  __shared__ Barrier filled[STAGES], vacated[STAGES];
  Memory& memory = *reinterpret_cast<Memory*>(aligned_shared());
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0), own = threadIdx.x % 128;
  const int blocks = __shfl_sync(WHOLE_WARP, (task.end_page - task.first_page + PAGES - 1) / PAGES, 0);
  // The second warpgroup has time to spare, so its first lanes each bring a page of every block.
  const bool copies = group == 1 && own < PAGES;
  const auto page_id = [&](int block) { return copies ? task.pages[min(task.first_page + block * PAGES + own, task.end_page - 1)] : 0; };
  const auto fetch = [&](int block, u32 id) {
    filled[block % STAGES].arrive_expecting(TILE_BYTES);
    copy_bulk(shared_address(memory.keys[block % STAGES]) + own * TILE_BYTES, a.pool + u64(id) * TILE_BYTES, TILE_BYTES, filled[block % STAGES]);
  };
  if (threadIdx.x < STAGES) filled[threadIdx.x].init(PAGES), vacated[threadIdx.x].init(8), publish_shared();
  __syncthreads();
  copy_queries(a, task, memory.queries);
  for (int block = 0; copies && block < min(STAGES, blocks); ++block) fetch(block, page_id(block));
  await_copies<0>();
  publish_shared();
  __syncthreads();

  float out[HALF / 2] = {};
  u32 weights[KEYS / 4];
  Softmax softmax;
  const auto sum_latents = [&](int block) {
    const u64 latents = tile_descriptor(shared_address(memory.keys[block % STAGES]) + group * HALF * 16, GROUP_STRIDE);
    softmax.rescale(out);
    pin(out), pin_operands(weights);
    begin_products();
#pragma unroll
    for (int page = 0; page < PAGES; ++page) product(out, weights + 4 * page, advance(latents, page * TILE_BYTES));
    commit_products();
    await_products<0>();
    pin(out);
    if (threadIdx.x % 32 == 0) vacated[block % STAGES].arrive();
  };

  if (group == 0) {
    const auto last_seen = [&](int row) { return min(task.position + (task.first + row) / HEADS, task.end_page * PAGE_TOKENS - 1); };
    const int row = own / 32 * 16 + own % 32 / 4, limits[2] = {last_seen(row), last_seen(row + 8)};
    const u64 queries = tile_descriptor(shared_address(memory.queries), GROUP_STRIDE);
    for (int block = 0; block < blocks; ++block) {
      const u64 keys = tile_descriptor(shared_address(memory.keys[block % STAGES]), GROUP_STRIDE);
      const int first_key = task.first_page * PAGE_TOKENS + block * KEYS;
      float scores[KEYS / 2];
      filled[block % STAGES].wait(block / STAGES % 2);
      begin_products();
#pragma unroll
      for (int k = 0; k < PADDED / 16; ++k) product(scores, advance(queries, k / 4 * 1024 + k % 4 * 32), advance(keys, k / 4 * 1024 + k % 4 * 32), k > 0);
      commit_products();
      await_products<0>();
      pin(scores);
      if (first_key + KEYS - 1 > last_seen(0)) {
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) scores[i] = first_key + column_of(i) > limits[half_of(i)] ? -INFINITE : scores[i];
      }
      softmax.absorb(scores, a.scale_log2);
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
      if (block > 0) sync_threads(TAKEN, 256);
#pragma unroll
      for (int i = 0; i < PAGES; ++i) memory.weights[i][own] = make_uint4(weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]);
      memory.decays[own] = make_float2(softmax.decay[0], softmax.decay[1]);
      signal_threads(HANDED, 256);
      sum_latents(block);
    }
    const float2 totals = make_float2(warp_reduce<4>(softmax.total[0], Sum()), warp_reduce<4>(softmax.total[1], Sum()));
    sync_threads(TAKEN, 256);
    memory.decays[own] = totals;
    signal_threads(HANDED, 256);
    write_half(a, task, 0, out, make_float2(softmax.peak[0], softmax.peak[1]), totals);
  } else {
    for (int block = 0; block < blocks; ++block) {
      const u32 coming = page_id(block + STAGES);
      filled[block % STAGES].wait(block / STAGES % 2);
      sync_threads(HANDED, 256);
#pragma unroll
      for (int i = 0; i < PAGES; ++i) {
        const uint4 four = memory.weights[i][own];
        weights[4 * i] = four.x, weights[4 * i + 1] = four.y, weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
      }
      softmax.decay[0] = memory.decays[own].x, softmax.decay[1] = memory.decays[own].y;
      signal_threads(TAKEN, 256);
      sum_latents(block);
      if (copies && block + STAGES < blocks) vacated[block % STAGES].wait(block / STAGES % 2), fetch(block + STAGES, coming);
      __syncwarp();
    }
    sync_threads(HANDED, 256);
    write_half(a, task, 1, out, float2{}, memory.decays[own]);
  }
}

// The grid is (runs of heads, item).
extern "C" __global__ void __launch_bounds__(256, 1) attend_decoded(const Arguments a) {
  const DecodeItem item = a.items[blockIdx.y];
  await_inputs();
  if (item.position < 0) return;
  const int pages = item.position / PAGE_TOKENS + 1;
  attend(a, {item.row, item.position, 1, int(blockIdx.x) * ROWS, a.pages + item.first_page, pages * item.share / item.shares,
             pages * (item.share + 1) / item.shares, item.shares > 1 ? a.partials + u64(blockIdx.y) * HEADS * PARTIAL : nullptr});
}

// The grid is (runs of queries, tile).
extern "C" __global__ void __launch_bounds__(256, 1) attend_prompt(const Arguments a) {
  const PromptTile tile = a.tiles[blockIdx.y];
  await_inputs();
  const int first = blockIdx.x * ROWS, last_token = min((first + ROWS - 1) / HEADS, tile.rows - 1);
  if (first >= tile.rows * HEADS) return;
  attend(a, {tile.row, tile.position, tile.rows, first, a.pages + tile.first_page, 0, (tile.position + last_token) / PAGE_TOKENS + 1, nullptr});
}
