// The gated delta net for sequences that add one token, with the convolution and the gated norm fused in. The grid is
// (value head, sequence). Bound by reading and writing the state, which is fetched while the projection still runs.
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

extern "C" __global__ void __launch_bounds__(THREADS, KEY_SIZE * VALUE_SIZE > 128 * 128 ? 1 : 2) delta_token(const Arguments a) {
  __shared__ __align__(16) float mixed[OWN_CHANNELS];
  let_next_kernel_start();
  const DeltaSpan span = a.spans[blockIdx.y];
  if (span.tokens == 0) {
    if (blockIdx.y == 0) await_inputs();
    return;
  }
  const int head = blockIdx.x, lane = threadIdx.x % 32, first_value = threadIdx.x / 32 * 16;
  StatePart state(a, span, head * VALUE_SIZE + first_value);
  float2 remembered[ROUNDS] = {}, newest_weight[ROUNDS];
  each_channel_pair(head, [&](int round, int, int channel) {
#pragma unroll
    for (int tap = 0; tap + 1 < TAPS; ++tap) {
      const int position = span.position + tap + 1 - TAPS;
      const float2 x = position < 0 ? make_float2(0, 0) : load_pair(ring_row(a, span, position) + channel);
      const float2 weight = load_pair(a.convolution + tap * CHANNELS + channel);
      remembered[round].x += x.x * weight.x, remembered[round].y += x.y * weight.y;
    }
    newest_weight[round] = load_pair(a.convolution + (TAPS - 1) * CHANNELS + channel);
  });
  // Two of the four lanes that share a pair of values each write one.
  const int written = first_value + lane / 4 + lane % 2 * 8;
  const float norm_weight = widen(a.norm[written]);

  await_inputs();
  const element* input = a.projected + u64(span.row) * IN_STRIDE;
  const float gate = silu(widen(input[CHANNELS + head * VALUE_SIZE + written]));
  const float decay = __expf(log_decay(a, span.row, head)), beta = strength(a, span.row, head);
  each_channel_pair(head, [&](int round, int own, int channel) {
    const u32 pair = *reinterpret_cast<const u32*>(input + channel);
    const float2 x = unpack(pair), weight = newest_weight[round];
    mixed[own] = silu(remembered[round].x + x.x * weight.x), mixed[own + 1] = silu(remembered[round].y + x.y * weight.y);
    if (own >= 2 * KEY_SIZE || head % SHARING == 0) *reinterpret_cast<u32*>(ring_row(a, span, span.position) + channel) = pair;
  });
  __syncthreads();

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
  const float key_scale = rsqrtf(whole(key_squares) + LENGTH_EPSILON);
  const float query_scale = rsqrtf((whole(query_squares) + LENGTH_EPSILON) * KEY_SIZE);
  overlap = whole(overlap);
  float change[2], result[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float value = mixed[2 * KEY_SIZE + first_value + lane / 4 + 8 * half];
    change[half] = key_scale * beta * (value - decay * key_scale * whole(by_key[half]));
    result[half] = query_scale * (decay * whole(by_query[half]) + overlap * change[half]);
  }
  const float own_result = lane % 2 ? result[1] : result[0];
  const float squares = block_reduce(lane % 4 < 2 ? own_result * own_result : 0.0f, Sum(), 0.0f);
  if (lane % 4 < 2)
    a.out[u64(span.row) * OUT_STRIDE + head * VALUE_SIZE + written] = narrow(own_result * rsqrtf(squares / VALUE_SIZE + a.epsilon) * norm_weight * gate);
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 2; i += 2) {
    const float2 k = pair_at(KEY_SIZE, i);
    state.values[i] = decay * state.values[i] + k.x * change[half_of(i)];
    state.values[i + 1] = decay * state.values[i + 1] + k.y * change[half_of(i)];
  }
  state.store();
}
