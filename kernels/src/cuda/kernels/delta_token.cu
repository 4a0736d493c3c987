// The gated delta net for sequences that add up to TOKENS tokens, with the convolution and the gated norm fused in. The
// grid is (value head, sequence). Bound by reading the state, which is fetched while the projection still runs.
#include "delta.cuh"

constexpr int THREADS = 2 * VALUE_SIZE, OWN_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE;
constexpr int ROUNDS = (OWN_CHANNELS / 2 + THREADS - 1) / THREADS;

DEVICE float2 load_pair(const element* from) { return unpack(*reinterpret_cast<const u32*>(from)); }

// Calls visit(round, index among this block's channels, channel) for this thread's pairs.
template <class Visit>
DEVICE void each_channel_pair(int head, Visit visit) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int own = 2 * (round * THREADS + threadIdx.x), key = head / SHARING * KEY_SIZE + own % KEY_SIZE;
    if (own < 2 * KEY_SIZE) visit(round, own, own / KEY_SIZE * KEYS_WIDTH + key);
    else if (own < OWN_CHANNELS) visit(round, own, 2 * KEYS_WIDTH + head * VALUE_SIZE + own - 2 * KEY_SIZE);
  }
}

// What this block's tokens give the recurrence.
struct Inputs {
  float mixed[TOKENS][OWN_CHANNELS];  // the query, the key and the value
  float gates[TOKENS][VALUE_SIZE], decays[TOKENS], strengths[TOKENS];
};

struct Convolution {
  float2 weights[ROUNDS][TAPS], seen[ROUNDS][TAPS];

  DEVICE Convolution(const Arguments& a, const DeltaSpan& span, int head) {
    each_channel_pair(head, [&](int round, int, int channel) {
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        const int position = span.position + tap - TAPS;
        weights[round][tap] = load_pair(a.convolution + tap * CHANNELS + channel);
        seen[round][tap] = tap == 0 || position < 0 ? make_float2(0, 0) : load_pair(ring_row(a, span, position) + channel);
      }
    });
  }

  DEVICE void run(const Arguments& a, const DeltaSpan& span, int head, Inputs& inputs) {
    each_channel_pair(head, [&](int round, int own, int channel) {
      u32 pairs[TOKENS];
#pragma unroll
      for (int token = 0; token < TOKENS; ++token)
        pairs[token] = *reinterpret_cast<const u32*>(a.projected + u64(span.row + min(token, span.tokens - 1)) * IN_STRIDE + channel);
#pragma unroll
      for (int token = 0; token < TOKENS; ++token) {
        float2 sum = {0, 0};
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
          const float2 x = seen[round][tap] = tap + 1 < TAPS ? seen[round][tap + 1] : unpack(pairs[token]);
          sum.x += x.x * weights[round][tap].x, sum.y += x.y * weights[round][tap].y;
        }
        inputs.mixed[token][own] = silu(sum.x), inputs.mixed[token][own + 1] = silu(sum.y);
        if (token < span.tokens && (own >= 2 * KEY_SIZE || head % SHARING == 0))
          *reinterpret_cast<u32*>(ring_row(a, span, span.position + token) + channel) = pairs[token];
      }
    });
  }
};

// Finds one token's update, and returns the result for the value that this lane writes.
DEVICE float recur(const StatePart& state, const float* mixed, float decay, float beta, LoggedUpdate& update) {
  const int lane = threadIdx.x % 32, first_value = threadIdx.x / 32 * 16;
  const auto pair_at = [&](int offset, int i) { return *reinterpret_cast<const float2*>(mixed + offset + column_of(i)); };
  float by_key[2] = {}, by_query[2] = {}, key_squares = 0, query_squares = 0, overlap = 0;
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 2; i += 4) {
    const float2 q = pair_at(0, i), k = pair_at(KEY_SIZE, i);
    query_squares += q.x * q.x + q.y * q.y, key_squares += k.x * k.x + k.y * k.y, overlap += q.x * k.x + q.y * k.y;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* s = state.values + i + 2 * half;
      by_key[half] += s[0] * k.x + s[1] * k.y, by_query[half] += s[0] * q.x + s[1] * q.y;
    }
  }
  const auto whole = [](float part) { return warp_reduce<4>(part, Sum()); };
  const auto own_half = [&](const float (&parts)[2]) {
    const float low = whole(parts[0]), high = whole(parts[1]);
    return lane % 2 ? high : low;
  };
  const int value = first_value + lane / 4 + lane % 2 * 8;
  const float key_scale = rsqrtf(whole(key_squares) + LENGTH_EPSILON);
  const float change = key_scale * beta * (mixed[2 * KEY_SIZE + value] - decay * key_scale * own_half(by_key));
  if (lane % 4 < 2) update.change[value] = change;
  for (int i = threadIdx.x; i < KEY_SIZE; i += THREADS) update.key[i] = mixed[KEY_SIZE + i];
  if (threadIdx.x == 0) update.decay = decay;
  return rsqrtf((whole(query_squares) + LENGTH_EPSILON) * KEY_SIZE) * (decay * own_half(by_query) + whole(overlap) * change);
}

// A block reads nothing while it computes, so it first asks the cache for the state of a sequence this much later.
constexpr u32 AHEAD = (128 + VALUE_HEADS - 1) / VALUE_HEADS;

DEVICE void prefetch_state(const Arguments& a, const DeltaSpan& span, int head, int updates) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 BYTES = MATRIX_BYTES / VALUE_HEADS;
  const auto prefetch = [](const void* from, u32 bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory"); };
  if (span.position == 0) return;
  prefetch(a.pool + span.state * STATE_BYTES + head * BYTES, BYTES);
  prefetch(&log_of(a, span, head), sizeof(Log) - (LOGGED - updates) * sizeof(LoggedUpdate));
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, KEY_SIZE * VALUE_SIZE > 128 * 128 ? 1 : 2) delta_token(const Arguments a) {
  __shared__ __align__(16) Inputs inputs;
  __shared__ LoggedUpdate updates[LOGGED];
  let_next_kernel_start();
  DeltaSpan span = a.spans[blockIdx.y];
  if (span.tokens == 0) {
    if (blockIdx.y == 0) await_inputs();
    return;
  }
  if (TOKENS == 1) span.tokens = 1;
  const DeltaSpan later = blockIdx.y + AHEAD < gridDim.y ? a.spans[blockIdx.y + AHEAD] : DeltaSpan{};
  const int head = blockIdx.x, lane = threadIdx.x % 32, first_value = threadIdx.x / 32 * 16;
  Log& log = log_of(a, span, head);
  int pending = log.pending(span.position);
  StatePart state(a, span, head * VALUE_SIZE + first_value);
  Convolution convolution(a, span, head);
  // Two of the four lanes that share a pair of values each write one.
  const int written = first_value + lane / 4 + lane % 2 * 8;
  const float norm_weight = widen(a.norm[written]);
  for (int i = threadIdx.x * 16; i < pending * sizeof(LoggedUpdate); i += THREADS * 16)
    stream_async(shared_address(updates) + i, reinterpret_cast<const char*>(log.updates) + i);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  if (threadIdx.x == 0) prefetch_state(a, later, head, pending);
  state.catch_up(updates, pending, first_value);

  await_inputs();
  for (int i = threadIdx.x; i < span.tokens * VALUE_SIZE; i += THREADS)
    inputs.gates[i / VALUE_SIZE][i % VALUE_SIZE] = silu(widen(a.projected[u64(span.row + i / VALUE_SIZE) * IN_STRIDE + CHANNELS + head * VALUE_SIZE + i % VALUE_SIZE]));
  if (const int token = THREADS - 1 - threadIdx.x; token < span.tokens)
    inputs.decays[token] = __expf(log_decay(a, span.row + token, head)), inputs.strengths[token] = strength(a, span.row + token, head);
  convolution.run(a, span, head, inputs);
  if (span.position == 0 || pending + span.tokens > LOGGED) {
    state.store();
    if (threadIdx.x == 0) log.settled = span.position;
    pending = 0;
  }
  __syncthreads();
  for (int token = 0; token < span.tokens; ++token) {
    if (token > 0) state.catch_up(updates + token - 1, 1, first_value);
    const float result = recur(state, inputs.mixed[token], inputs.decays[token], inputs.strengths[token], updates[token]);
    const float scale = rsqrtf(block_reduce(lane % 4 < 2 ? result * result : 0.0f, Sum(), 0.0f) / VALUE_SIZE + a.epsilon);
    if (lane % 4 < 2) a.out[u64(span.row + token) * OUT_STRIDE + head * VALUE_SIZE + written] = narrow(result * scale * norm_weight * inputs.gates[token][written]);
  }
  for (int i = threadIdx.x; i < span.tokens * sizeof(LoggedUpdate) / 16; i += THREADS)
    reinterpret_cast<float4*>(log.updates + pending)[i] = reinterpret_cast<const float4*>(updates)[i];
}
