// Attention for sequences that add up to TOKENS tokens, with the head norms, rope and the KV write fused in. Bound by
// reading KV. The queries of one kv head are numbered token by token, and the grid is (kv head x runs of 16 queries,
// item). Each of a block's WARPS streams its own pages through its own STAGES buffers; where a sequence has several
// shares, the last block of each group of them to finish merges the group.
#include "warp_attention.cuh"

constexpr int QUERIES = GROUP * TOKENS, RUNS = (QUERIES + 15) / 16, RUN_QUERIES = QUERIES < 16 ? QUERIES : 16;
constexpr int OWN_QUERIES = (RUN_QUERIES + WARPS - 1) / WARPS, OWN_TOKENS = (TOKENS + WARPS - 1) / WARPS;
// A partial result: the unnormalised output, then two places for its peak and its total. Rounds of merging use those in
// turn, since many threads read them.
constexpr int PARTIAL = PADDED + 4;
static_assert(16 * PARTIAL * 4 <= STAGES * PAGE_BYTES, "a warp's results reuse its buffers");

// In merging, a thread takes SPAN quads of one query from up to FAN_IN partial results, and asks for them all at once.
constexpr int QUADS = HEAD_SIZE / 4, QUADS_A_THREAD = RUN_QUERIES * QUADS / (32 * WARPS);
constexpr int SPAN = PADDED > 128 && QUADS_A_THREAD >= 4 && QUADS % 4 == 0 ? 4 : QUADS_A_THREAD >= 2 ? 2 : 1, FAN_IN = SPAN == 1 ? 12 : 8;

template <bool IS_SHARED, class T>
DEVICE T load_partial(const T* from) { return IS_SHARED ? *from : __ldcg(from); }

// `source(index, query)` is a partial result. Calls finish(query, column of each quad, merged quads).
template <int MOST, bool IS_SHARED, class Source, class Finish>
DEVICE void merge(int queries, int count, int round, Source source, Finish finish) {
  constexpr int LANES = QUADS / SPAN;
  for (int i = threadIdx.x; i < queries * LANES; i += 32 * WARPS) {
    int columns[SPAN];
    float4 outs[MOST][SPAN];
    float2 weights[MOST];
#pragma unroll
    for (int k = 0; k < SPAN; ++k) columns[k] = (i % LANES + k * LANES) * 4;
#pragma unroll
    for (int j = 0; j < MOST; ++j) {
      const float* partial = source(min(j, count - 1), i / LANES);
      weights[j] = load_partial<IS_SHARED>(reinterpret_cast<const float2*>(partial + PADDED) + round % 2);
#pragma unroll
      for (int k = 0; k < SPAN; ++k) outs[j][k] = load_partial<IS_SHARED>(reinterpret_cast<const float4*>(partial + columns[k]));
    }
    float peak = -INFINITE;
#pragma unroll
    for (int j = 0; j < MOST; ++j) peak = fmaxf(peak, weights[j].x);
    Merged merged[SPAN];
#pragma unroll
    for (int k = 0; k < SPAN; ++k) {
      merged[k].peak = peak;
#pragma unroll
      for (int j = 0; j < MOST; ++j)
        if (j < count) merged[k].add_under_peak(outs[j][k], weights[j]);
    }
    finish(i / LANES, columns, merged);
  }
}

// The bound on registers leaves room for the next kernel to start beside this one.
extern "C" __global__ void __launch_bounds__(32 * WARPS, PADDED <= 128 ? 4 : 1) decode_attention(const Arguments a) {
  extern __shared__ __align__(16) char buffers[];
  __shared__ __align__(16) char queries[TILE_BYTES];
  __shared__ __align__(16) element fresh[TOKENS][2][HEAD_SIZE];  // the new keys and values
  __shared__ bool merges;
  const DecodeItem item = a.items[blockIdx.y];
  const int kv_head = blockIdx.x / RUNS, run = blockIdx.x % RUNS, tokens = TOKENS == 1 ? 1 : item.tokens;
  const int own_queries = min(16, GROUP * tokens - run * 16);
  if (item.position < 0 || own_queries <= 0) {
    if (blockIdx.y == 0) await_inputs();
    return;
  }
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto token_of = [&](int query) { return min((run * 16 + query) / GROUP, tokens - 1); };
  const auto head_of = [&](int query) { return kv_head * GROUP + (run * 16 + query) % GROUP; };
  const int window = window_of(a, item.row);
  const int lowest = first_visible(window, item.position) / PAGE_TOKENS, newest = (item.position + tokens - 1) / PAGE_TOKENS;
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
  // The last warps have the fewest queries, so they take the new tokens.
  const auto own_token = [&](int i) { return WARPS - 1 - warp + i * WARPS; };
  const auto is_fresh = [&](int token, int from, int to) {
    const int page = (item.position + token) / PAGE_TOKENS;
    return CAUSAL && token < tokens && from <= page && page < to;
  };
  const auto angles_of = [&](int token) { return Angles(a, item.row + token, item.position + token); };
  u32 fresh_ids[OWN_TOKENS];
  Angles query_angles[OWN_QUERIES], key_angles[OWN_TOKENS];
#pragma unroll
  for (int i = 0; i < OWN_TOKENS; ++i) {
    const int token = min(own_token(i), tokens - 1);
    fresh_ids[i] = page_id((item.position + token) / PAGE_TOKENS), key_angles[i] = angles_of(TOKENS == 1 ? 0 : token);
  }
#pragma unroll
  for (int i = 0; i < OWN_QUERIES; ++i) query_angles[i] = TOKENS == 1 ? key_angles[0] : angles_of(token_of(warp + i * WARPS));
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) fetch(first + stage * WARPS, ids[stage], stage);
  for (int i = threadIdx.x; i < TILE_BYTES / 16; i += 32 * WARPS) reinterpret_cast<uint4*>(queries)[i] = make_uint4(0, 0, 0, 0);
  __syncthreads();

  await_inputs();
  const auto head_in = [&](int token, int head) { return a.qkv + u64(item.row + token) * QKV_STRIDE + head * HEAD_SIZE; };
  Head query[OWN_QUERIES], added[OWN_TOKENS][2];
#pragma unroll
  for (int i = 0; i < OWN_QUERIES; ++i)
    if (warp + i * WARPS < own_queries) query[i].load(head_in(token_of(warp + i * WARPS), head_of(warp + i * WARPS)));
#pragma unroll
  for (int i = 0; i < 2 * OWN_TOKENS; ++i)
    if (is_fresh(own_token(i / 2), first - warp, end)) added[i / 2][i % 2].load(head_in(own_token(i / 2), QUERY_HEADS + i % 2 * KV_HEADS + kv_head));
#pragma unroll
  for (int i = 0; i < OWN_TOKENS; ++i) {
    const int token = own_token(i);
    if (!is_fresh(token, first - warp, end)) continue;
    added[i][0].normalise_and_rotate(a.key_norm, a.key_epsilon, key_angles[i]);
    added[i][1].make_finite();
#pragma unroll
    for (int is_value = 0; is_value < 2; ++is_value) {
      added[i][is_value].store([&](int index) { return fresh[token][is_value] + index; });
      if (run == 0) added[i][is_value].cache(a, page_of(a, fresh_ids[i], kv_head), (item.position + token) % PAGE_TOKENS, is_value);
    }
  }
#pragma unroll
  for (int i = 0; i < OWN_QUERIES; ++i) {
    if (warp + i * WARPS >= own_queries) break;
    query[i].normalise_and_rotate(a.query_norm, a.query_epsilon, query_angles[i], query_angles[i].query_factor);
    query[i].store_in_tile(queries, warp + i * WARPS);
  }
  __syncthreads();

  WarpAttention attention;
  const QueryRows rows{{item.position + token_of(lane / 4), item.position + token_of(lane / 4 + 8)}, {head_of(lane / 4), head_of(lane / 4 + 8)}, window};
  for (int page = first, stage = 0; page < end; page += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    const u32 coming = page_id(page + STAGES * WARPS);
    // Any sooner, the next kernel would take memory bandwidth and room that this one needs.
    if (page + STAGES * WARPS >= end) let_next_kernel_start();
    char* buffer = own + stage * PAGE_BYTES;
    await_copies<STAGES - 1>();
    __syncwarp();
    if (CAUSAL && page >= item.position / PAGE_TOKENS) {
      // The page may have been fetched before these tokens reached it.
      for (int token = 0; token < tokens; ++token) {
        if (!is_fresh(token, page, page + 1)) continue;
        Head key, value;
        key.load(fresh[token][0]), value.load(fresh[token][1]);
        key.cache(a, buffer, (item.position + token) % PAGE_TOKENS, false), value.cache(a, buffer, (item.position + token) % PAGE_TOKENS, true);
      }
      __syncwarp();
    }
    attention.attend<1>(a, shared_address(queries), shared_address(buffer), page * PAGE_TOKENS, rows);
    __syncwarp();
    fetch(page + STAGES * WARPS, coming, stage);
  }

#pragma unroll
  for (int half = 0; half < (RUN_QUERIES + 7) / 8; ++half) {
    float* partial = reinterpret_cast<float*>(own) + (lane / 4 + 8 * half) * PARTIAL;
    const float total = warp_reduce<4>(attention.softmax.total[half], Sum());
#pragma unroll
    for (int i = 2 * half; i < PADDED / 2; i += 4)
      *reinterpret_cast<float2*>(partial + column_of(i)) = make_float2(attention.out[i], attention.out[i + 1]);
    if (lane % 4 == 0) *reinterpret_cast<float2*>(partial + PADDED) = make_float2(attention.softmax.peak[half], total);
  }
  __syncthreads();

  const int first_item = blockIdx.y - item.share;
  const auto partial_of = [&](int share, int query) {
    return a.partials + ((u64(first_item + share) * KV_HEADS + kv_head) * QUERIES + run * 16 + query) * PARTIAL;
  };
  // This block stands for `covered` shares from `share` on.
  int share = item.share, covered = 1, round = 0;
  const auto finish = [&](int query, const int (&columns)[SPAN], const Merged (&merged)[SPAN]) {
    if (covered < item.shares) {
      float* partial = partial_of(share, query);
#pragma unroll
      for (int k = 0; k < SPAN; ++k) *reinterpret_cast<float4*>(partial + columns[k]) = merged[k].out;
      if (columns[0] == 0) reinterpret_cast<float2*>(partial + PADDED)[round % 2] = make_float2(merged[0].peak, merged[0].total);
      return;
    }
    const int row = item.row + token_of(query), head = head_of(query) * HEAD_SIZE;
    float2 gates[SPAN][2];
#pragma unroll
    for (int k = 0; k < 2 * SPAN; ++k) gates[k / 2][k % 2] = gates_at(a, row, head + columns[k / 2] + k % 2 * 2);
#pragma unroll
    for (int k = 0; k < SPAN; ++k)
      merged[k].write(a.out + u64(row) * OUT_STRIDE + head + columns[k], make_float4(gates[k][0].x, gates[k][0].y, gates[k][1].x, gates[k][1].y));
  };
  const auto of_warp = [&](int other, int query) { return reinterpret_cast<const float*>(buffers + other * STAGES * PAGE_BYTES) + query * PARTIAL; };
  merge<WARPS, true>(own_queries, WARPS, 0, of_warp, finish);

  while (covered < item.shares) {
    const int step = covered, earlier_round = round++;
    covered *= FAN_IN, share -= share % covered;
    const int members = min(FAN_IN, (item.shares - share + step - 1) / step);
    __syncthreads();
    if (threadIdx.x == 0) {
      u32 arrived;
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(arrived) : "l"(a.arrivals + (first_item + share + earlier_round) * gridDim.x + blockIdx.x), "r"(members - 1) : "memory");
      merges = arrived == members - 1;
    }
    __syncthreads();
    if (!merges) return;
    merge<FAN_IN, false>(own_queries, members, earlier_round, [&](int member, int query) { return partial_of(share + member * step, query); }, finish);
  }
}
