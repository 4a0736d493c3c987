// Attention of prompt tiles over their sequences' pages, on Hopper. Blocks stay resident and take (tile, query head)
// tasks in turn. One warp copies blocks of PAGES pages; two warpgroups of 64 rows take turns on the tensor cores, so that
// one's softmax runs under the other's products. With two QUERY_BUFFERS, the next task's queries arrive meanwhile. Bound
// by the tensor cores. An FP8 cache is copied by a whole warpgroup, which widens it on the way.
#include "attention.cuh"
#include "hopper.cuh"

constexpr int KEYS = PAGES * PAGE_TOKENS, BLOCK_BYTES = PAGES * TILE_BYTES;
constexpr int CONSUMERS = 256, GROUP_STRIDE = PADDED * 16, QUERY_BYTES = PROMPT_ROWS * PADDED * 2;
constexpr int COPYING_WARPS = FP8_CACHE ? 4 : 1, COPYING_REGISTERS = FP8_CACHE ? 72 : 40;
constexpr u32 TURN = 1, QUERIES_READY = 3;

// A ring of blocks of keys, or of values.
struct Ring {
  Barrier full[STAGES], empty[STAGES];

  DEVICE void await(int block) { full[block % STAGES].wait(block / STAGES % 2); }

  DEVICE void release(int block) {
    if (threadIdx.x % 32 == 0) empty[block % STAGES].arrive();
  }

  DEVICE void await_room(int block) {
    if (block >= STAGES) empty[block % STAGES].wait((block / STAGES - 1) % 2);
  }

  // Lane i brings page i of the block.
  DEVICE void fill(int block, u32 memory, const char* from) {
    const int stage = block % STAGES, lane = threadIdx.x % 32;
    await_room(block);
    if (lane == 0) full[stage].arrive_expecting(BLOCK_BYTES);
    __syncwarp();
    if (lane < PAGES) copy_bulk(memory + stage * BLOCK_BYTES + lane * TILE_BYTES, from, TILE_BYTES, full[stage]);
  }
};

struct Task {
  PromptTile tile;
  int head, window, lowest, newest, blocks;  // no blocks: the work has run out

  // Tasks are sorted by length, so dealing them out back and forth gives every block about as much.
  DEVICE Task(const Arguments& a, int round) {
    const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    tile = a.tiles[min(index / QUERY_HEADS, a.tile_count - 1)];
    head = index % QUERY_HEADS;
    window = window_of(a, tile.row);
    lowest = first_visible(window, tile.position) / PAGE_TOKENS, newest = position_in(tile, tile.rows - 1) / PAGE_TOKENS;
    blocks = index < a.tile_count * QUERY_HEADS ? (newest - lowest) / PAGES + 1 : 0;
  }

  // Lane i gets page i of the block.
  DEVICE u32 page_id(const Arguments& a, int block) const {
    return a.pages[tile.first_page + min(lowest + block * PAGES + int(threadIdx.x % 32 % PAGES), newest)];
  }
};

struct Shared {
  Ring &key_ring, &value_ring;
  u32 keys, values;
};

// `used` counts the blocks of this thread block's earlier tasks, which places a block in the rings.
DEVICE void copy_blocks(const Arguments& a, const Shared& shared, const Task& task, int used) {
  u32 id = task.page_id(a, 0);
  for (int block = 0; block < task.blocks; ++block) {
    const char* page = page_of(a, id, task.head / GROUP);
    id = task.page_id(a, block + 1);
    shared.key_ring.fill(used + block, shared.keys, page);
    shared.value_ring.fill(used + block, shared.values, page + TILE_BYTES);
  }
}

// A piece is 16 elements of one token. A thread asks for its next piece as soon as it has widened one.
DEVICE void widen_blocks(const Arguments& a, const Shared& shared, const Task& task, int used) {
  constexpr int PIECES = PAGES * PADDED / 128;
  const auto piece_of = [](int i) { return i * 128 + threadIdx.x % 128; };
  const auto load = [&](u32 ids, bool values, int i) {
    const char* page = page_of(a, __shfl_sync(WHOLE_WARP, ids, piece_of(i) / PADDED), task.head / GROUP);
    return __ldcg(reinterpret_cast<const uint4*>(page + values * CACHED_BYTES) + piece_of(i) % PADDED);
  };
  uint4 pieces[PIECES];
  const auto fill = [&](Ring& ring, u32 memory, int block, u32 next_ids, bool values_next) {
    ring.await_room(block);
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const u32 tile = memory + block % STAGES * BLOCK_BYTES + piece_of(i) / PADDED * TILE_BYTES, run = piece_of(i) % PADDED / 16;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pair = [&](u32 word) { return from_fp8(half ? word : word << 8); };
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(tile + tile_offset(threadIdx.x % 16, 2 * run + half)),
                     "r"(pair(pieces[i].x)), "r"(pair(pieces[i].y)), "r"(pair(pieces[i].z)), "r"(pair(pieces[i].w)) : "memory");
      }
      pieces[i] = load(next_ids, values_next, i);
    }
    publish_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.full[block % STAGES].arrive();
  };
  u32 ids = task.page_id(a, 0);
#pragma unroll
  for (int i = 0; i < PIECES; ++i) pieces[i] = load(ids, false, i);
  for (int block = 0; block < task.blocks; ++block) {
    const u32 next_ids = task.page_id(a, block + 1);
    fill(shared.key_ring, shared.keys, used + block, ids, true);
    fill(shared.value_ring, shared.values, used + block, ids = next_ids, false);
  }
}

template <class Then>
DEVICE void attend(const Arguments& a, const Shared& shared, const Task& task, int used, u32 queries, int group, Then after_products) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const QueryRows rows{{position_in(task.tile, row), position_in(task.tile, row + 8)}, {task.head, task.head}, task.window};
  const int first_position = position_in(task.tile, group * 64), end = used + task.blocks;
  const u64 query_tile = tile_descriptor(queries + group * 4 * TILE_BYTES, GROUP_STRIDE);
  float scores[KEYS / 2], out[PADDED / 2] = {};
  u32 weights[KEYS / 4];
  Softmax softmax;

  const auto start_scores = [&](int block) {
    const u64 key_tile = tile_descriptor(shared.keys + block % STAGES * BLOCK_BYTES, GROUP_STRIDE);
    pin(scores);
    begin_products();
#pragma unroll
    for (int k = 0; k < (HEAD_SIZE + 15) / 16; ++k) {
      const u32 offset = k / 4 * 1024 + k % 4 * 32;
      product(scores, advance(query_tile, offset), advance(key_tile, offset), k > 0);
    }
    commit_products();
  };
  const auto start_output = [&](int block) {
    const u64 value_tile = tile_descriptor(shared.values + block % STAGES * BLOCK_BYTES, GROUP_STRIDE);
    shared.value_ring.await(block);
    pin(out);
    begin_products();
#pragma unroll
    for (int page = 0; page < PAGES; ++page) product(out, weights + 4 * page, advance(value_tile, page * TILE_BYTES));
    commit_products();
  };
  const auto weigh_scores = [&](int block) {
    pin(scores);
    shared.key_ring.release(block);
    const int first_key = task.lowest * PAGE_TOKENS + (block - used) * KEYS;
    if (REACH == SPARSE_BLOCKS || first_key + KEYS - 1 > first_position || first_key < first_visible(task.window, position_in(task.tile, group * 64 + 63)))
      mask(a, scores, first_key, rows);
    softmax.absorb(scores, a.scale_log2);
    // Waiting here also stops the assembler from hoisting the wait for the output above the softmax.
    if (block + 1 < end) shared.key_ring.await(block + 1);
  };
  const auto pack_weights = [&]() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
  };

  shared.key_ring.await(used);
  start_scores(used);
  await_products<0>();
  weigh_scores(used);
  pack_weights();
  for (int block = used + 1; block < end; ++block) {
    sync_threads(TURN + group, CONSUMERS);
    start_scores(block);
    start_output(block - 1);
    signal_threads(TURN + (group ^ 1), CONSUMERS);
    await_products<1>();
    weigh_scores(block);
    await_products<0>();
    pin(out);
    shared.value_ring.release(block - 1);
    softmax.rescale(out);
    pack_weights();
  }
  start_output(end - 1);
  await_products<0>();
  pin(out);
  shared.value_ring.release(end - 1);
  after_products();
  write_rows(a, task.tile, task.head, softmax, out);
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1) prompt_attention(const Arguments a) {
  __shared__ Ring key_ring, value_ring;
  let_next_kernel_start();
  const u32 keys = shared_address(aligned_shared()), queries = keys + 2 * STAGES * BLOCK_BYTES;
  const Shared shared{key_ring, value_ring, keys, keys + STAGES * BLOCK_BYTES};
  if (threadIdx.x < STAGES) {
    key_ring.full[threadIdx.x].init(COPYING_WARPS), value_ring.full[threadIdx.x].init(COPYING_WARPS);
    key_ring.empty[threadIdx.x].init(CONSUMERS / 32), value_ring.empty[threadIdx.x].init(CONSUMERS / 32);
    publish_shared();
  }
  __syncthreads();
  Task task(a, 0);
  await_inputs();

  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPYING_REGISTERS));
    if (threadIdx.x >= CONSUMERS + 32 * COPYING_WARPS) return;
    for (int round = 0, used = 0; task.blocks; used += task.blocks, task = Task(a, ++round))
      FP8_CACHE ? widen_blocks(a, shared, task, used) : copy_blocks(a, shared, task, used);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - COPYING_REGISTERS) / 2));
    copy_queries(a, task.tile, task.head, queries);
    if (group == 1) signal_threads(TURN, CONSUMERS);
    for (int round = 0, used = 0; task.blocks; used += task.blocks, task = Task(a, ++round)) {
      const auto fetch_next = [&]() {
        const Task next(a, round + 1);
        if (next.blocks) copy_queries(a, next.tile, next.head, queries + (round + 1) % QUERY_BUFFERS * QUERY_BYTES);
      };
      await_copies<0>();
      publish_shared();
      sync_threads(QUERIES_READY + group, 128);
      if (QUERY_BUFFERS == 2) fetch_next();
      attend(a, shared, task, used, queries + round % QUERY_BUFFERS * QUERY_BYTES, group, [&]() {
        if (QUERY_BUFFERS == 1) sync_threads(QUERIES_READY + group, 128), fetch_next();
      });
    }
    if (group == 0) sync_threads(TURN, CONSUMERS);
  }
}
