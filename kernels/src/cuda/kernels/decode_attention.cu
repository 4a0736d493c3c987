// Attention for sequences that add one token, with the head norms, rope and the KV write fused in. Bound by reading
// KV. The grid is (kv head x runs of 16 query heads, item). Each of a block's WARPS streams its own pages through
// its own STAGES buffers; where a sequence has several shares, the last block to finish merges them.
#include "warp_attention.cuh"

constexpr int RUNS = (GROUP + 15) / 16, RUN_HEADS = GROUP < 16 ? GROUP : 16;
constexpr int OWN_HEADS = (RUN_HEADS + WARPS - 1) / WARPS;
// A partial result: the unnormalised output, then its peak and its total.
constexpr int PARTIAL = PADDED + 4;
static_assert(16 * PARTIAL * 4 <= STAGES * PAGE_BYTES, "a warp's results reuse its buffers");

extern "C" __global__ void __launch_bounds__(32 * WARPS) decode_attention(const Arguments a) {
  extern __shared__ __align__(16) char buffers[];
  __shared__ __align__(16) char queries[TILE_BYTES];
  __shared__ bool merges;
  const DecodeItem item = a.items[blockIdx.y];
  if (item.position < 0) {
    if (blockIdx.y == 0) await_inputs();
    return;
  }
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int kv_head = blockIdx.x / RUNS, run = blockIdx.x % RUNS;
  const int first_head = kv_head * GROUP + run * 16, heads = min(16, GROUP - run * 16);
  const int window = window_of(a, item.row);
  const int lowest = first_visible(window, item.position) / PAGE_TOKENS, newest = item.position / PAGE_TOKENS;
  const int visible = newest + 1 - lowest;
  const int first = lowest + visible * item.share / item.shares + warp, end = lowest + visible * (item.share + 1) / item.shares;

  char* own = buffers + warp * STAGES * PAGE_BYTES;
  const auto page_id = [&](int page) { return page < end ? a.pages[item.first_page + page] : 0u; };
  const auto fetch = [&](int page, u32 id, int stage) {
    if (page < end) {
      const char* from = page_of(a, id, kv_head);
#pragma unroll
      for (int i = 0; i < PAGE_BYTES; i += 512) stream_async(shared_address(own) + stage * PAGE_BYTES + i + lane * 16, from + i + lane * 16);
    }
    commit_copies();
  };
  u32 ids[STAGES];
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) ids[stage] = page_id(first + stage * WARPS);
  const u32 newest_id = a.pages[item.first_page + newest];
  const Angles angles(a, item.row, item.position);
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) fetch(first + stage * WARPS, ids[stage], stage);
  for (int i = threadIdx.x; i < TILE_BYTES / 16; i += 32 * WARPS) reinterpret_cast<uint4*>(queries)[i] = make_uint4(0, 0, 0, 0);
  __syncthreads();

  await_inputs();
  const element* qkv = a.qkv + u64(item.row) * QKV_STRIDE;
  const bool holds_newest = CAUSAL && first <= newest && newest < end && (newest - first) % WARPS == 0;
  Head query[OWN_HEADS], key, value;
#pragma unroll
  for (int i = 0; i < OWN_HEADS; ++i)
    if (warp + i * WARPS < heads) query[i].load(qkv + (first_head + warp + i * WARPS) * HEAD_SIZE);
  if (holds_newest) {
    key.load(qkv + (QUERY_HEADS + kv_head) * HEAD_SIZE);
    value.load(qkv + (QUERY_HEADS + KV_HEADS + kv_head) * HEAD_SIZE);
    key.normalise_and_rotate(a.key_norm, a.key_epsilon, angles);
    value.make_finite();
  }
#pragma unroll
  for (int i = 0; i < OWN_HEADS; ++i) {
    if (warp + i * WARPS >= heads) break;
    query[i].normalise_and_rotate(a.query_norm, a.query_epsilon, angles, angles.query_factor);
    query[i].store_in_tile(queries, warp + i * WARPS);
  }
  __syncthreads();

  WarpAttention attention;
  const QueryRows rows{{item.position, item.position}, {first_head + lane / 4, first_head + lane / 4 + 8}, window};
  for (int page = first, stage = 0; page < end; page += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    const u32 coming = page_id(page + STAGES * WARPS);
    // Any sooner, the next kernel would take memory bandwidth and room that this one needs.
    if (page + STAGES * WARPS >= end) let_next_kernel_start();
    char* buffer = own + stage * PAGE_BYTES;
    await_copies<STAGES - 1>();
    __syncwarp();
    if (CAUSAL && page == newest) {
      // The page was fetched without this token, so the token goes into both copies.
      const u32 row = item.position % PAGE_TOKENS;
      key.store_in_tile(buffer, row);
      value.store_in_tile(buffer + TILE_BYTES, row);
      if (run == 0) {
        key.store_in_tile(page_of(a, newest_id, kv_head), row);
        value.store_in_tile(page_of(a, newest_id, kv_head) + TILE_BYTES, row);
      }
      __syncwarp();
    }
    attention.attend<1>(a, shared_address(queries), shared_address(buffer), page * PAGE_TOKENS, rows);
    __syncwarp();
    fetch(page + STAGES * WARPS, coming, stage);
  }

#pragma unroll
  for (int half = 0; half < (RUN_HEADS + 7) / 8; ++half) {
    float* partial = reinterpret_cast<float*>(own) + (lane / 4 + 8 * half) * PARTIAL;
    const float total = warp_reduce<4>(attention.softmax.total[half], Sum());
#pragma unroll
    for (int i = 2 * half; i < PADDED / 2; i += 4)
      *reinterpret_cast<float2*>(partial + column_of(i)) = make_float2(attention.out[i], attention.out[i + 1]);
    if (lane % 4 == 0) *reinterpret_cast<float2*>(partial + PADDED) = make_float2(attention.softmax.peak[half], total);
  }
  __syncthreads();

  constexpr int QUADS = HEAD_SIZE / 4;
  const auto write = [&](const Merged& merged, int quad) {
    const int column = first_head * HEAD_SIZE + quad * 4;
    const float2 low = gates_at(a, item.row, column), high = gates_at(a, item.row, column + 2);
    merged.write(a.out + u64(item.row) * OUT_STRIDE + column, make_float4(low.x, low.y, high.x, high.y));
  };
  const int first_item = blockIdx.y - item.share;
  const auto partial_of = [&](int share, int head) { return a.partials + (u64(first_item + share) * QUERY_HEADS + first_head + head) * PARTIAL; };
  for (int i = threadIdx.x; i < heads * QUADS; i += 32 * WARPS) {
    const int head = i / QUADS, column = i % QUADS * 4;
    Merged merged;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      const float* partial = reinterpret_cast<const float*>(buffers + other * STAGES * PAGE_BYTES) + head * PARTIAL;
      merged.add(*reinterpret_cast<const float4*>(partial + column), *reinterpret_cast<const float2*>(partial + PADDED));
    }
    if (item.shares == 1) {
      write(merged, i);
    } else {
      float* partial = partial_of(item.share, head);
      *reinterpret_cast<float4*>(partial + column) = merged.out;
      if (column == 0) *reinterpret_cast<float2*>(partial + PADDED) = make_float2(merged.peak, merged.total);
    }
  }
  if (item.shares == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) {
    u32 arrived;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(arrived) : "l"(a.arrivals + first_item * gridDim.x + blockIdx.x), "r"(item.shares - 1) : "memory");
    merges = arrived == item.shares - 1;
  }
  __syncthreads();
  if (!merges) return;
  for (int i = threadIdx.x; i < heads * QUADS; i += 32 * WARPS) {
    constexpr int AT_ONCE = 16;
    Merged merged;
    for (int base = 0; base < item.shares; base += AT_ONCE) {
      float4 outs[AT_ONCE];
      float2 weights[AT_ONCE];
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) {
        const float* partial = partial_of(min(base + j, item.shares - 1), i / QUADS);
        outs[j] = __ldcg(reinterpret_cast<const float4*>(partial) + i % QUADS);
        weights[j] = __ldcg(reinterpret_cast<const float2*>(partial + PADDED));
      }
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j)
        if (base + j < item.shares) merged.add(outs[j], weights[j]);
    }
    write(merged, i);
  }
}
