// Chooses a token from each float32 row of logits, as `Choice` in batch.rs defines it. Bound by reading the row:
// once in `sample_plain`, and two to four times in `sample_general`. Every sum that decides a token is an integer,
// so tensor ranks that sample side by side always agree.
#include "noise.cuh"

constexpr u32 NONE = 0xffffffffu;
constexpr u32 IN_PROMPT = 0x80000000u;
constexpr u32 GENERAL = 1, PENALISED = 2, TENTATIVE = 4;
constexpr u32 THREADS = 1024, MAX_CANDIDATES = 4096;

struct Row {
  u64 noise_key;
  u32 flags, forced, slot, vocabulary, top_k;
  float inverse_temperature;  // 0 is greedy
  float min_p_gap;            // how far below the best a score may lie
  float top_p, repetition, presence, frequency;
  u32 first_adjustment;
  u16 adjustments, uncounted;  // the uncounted tokens follow the adjustments
  u32 top_logprobs;  // NONE for no logprobs
  u32 first_result;
  u32 mask;  // NONE, or the word of `masks` at which its allowed tokens begin
};

struct TokenValue {
  u32 token;
  float value;
};

struct Arguments {
  const float* logits;
  float* scores;
  const Row* rows;
  const TokenValue* adjustments;
  const u32* masks;
  TokenValue* results;  // in host memory: the choice, then the alternatives
  u32* last_chosen;
  u32* counts;  // [slot, stride]
  u64* winners;
  u32* arrivals;
  u32 width, stride;
};

// Unsigned integers that sort as the floats do.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return bits & 0x80000000u ? ~bits : bits | 0x80000000u;
}

DEVICE float unordered(u32 key) { return __uint_as_float(key & 0x80000000u ? key & 0x7fffffffu : ~key); }

// The largest rank is the best score with the lowest id; 0 is no token at all.
DEVICE u64 rank_of(float score, u32 token) { return score > -INFINITE ? u64(ordered(score)) << 32 | ~token : 0; }
DEVICE u32 token_of(u64 rank) { return rank ? ~u32(rank) : 0; }
DEVICE float score_of(u64 rank) { return rank ? unordered(u32(rank >> 32)) : -INFINITE; }

DEVICE void record(const Arguments& a, const Row& row, u32 token, float logprob) {
  a.results[row.first_result] = {token, logprob};
  if (row.slot == NONE || row.flags & TENTATIVE) return;
  a.last_chosen[row.slot] = token;
  a.counts[u64(row.slot) * a.stride + token] += 1;
}

// Rows with no filter, penalty, bias, mask or logprobs. Several blocks share a row, and the last to finish records it.
extern "C" __global__ void __launch_bounds__(256) sample_plain(const Arguments a) {
  let_next_kernel_start();
  const Row row = a.rows[blockIdx.x];
  await_inputs();
  if (row.flags & GENERAL) return;
  const float* logits = a.logits + u64(blockIdx.x) * a.stride;
  float best = -INFINITE;
  u32 best_token = 0;
#pragma unroll 4
  for (u32 i = (blockIdx.y * 256 + threadIdx.x) * 4; i < row.vocabulary; i += gridDim.y * 1024) {
    const float4 four = *reinterpret_cast<const float4*>(logits + i);
    const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (u32 j = 0; j < 4; ++j) {
      float score = values[j];
      if (row.inverse_temperature > 0.0f) score = score * row.inverse_temperature + gumbel(row.noise_key, i + j);
      if (i + j < row.vocabulary && score > best) best = score, best_token = i + j;
    }
  }
  const u64 winner = block_reduce(rank_of(best, best_token), Max(), 0ull);
  if (threadIdx.x != 0) return;
  atomicMax(a.winners + blockIdx.x, winner);
  __threadfence();
  if (atomicInc(a.arrivals + blockIdx.x, gridDim.y - 1) != gridDim.y - 1) return;
  __threadfence();
  record(a, row, token_of(atomicExch(a.winners + blockIdx.x, 0ull)), 0.0f);
}

// The tokens still in play: a whole row, or a short list in shared memory.
struct Field {
  const float* scores;
  const TokenValue* list;
  u32 size;

  template <class Visit>
  DEVICE void each(Visit visit) const {
    if (list) {
      for (u32 i = threadIdx.x; i < size; i += THREADS) visit(list[i].value, list[i].token);
      return;
    }
    // Loading a run before visiting it keeps enough reads in flight for one block to stream a row.
    constexpr u32 RUN = 8;
    for (u32 first = threadIdx.x; first < size; first += RUN * THREADS) {
      float run[RUN];
#pragma unroll
      for (u32 j = 0; j < RUN; ++j) run[j] = first + j * THREADS < size ? scores[first + j * THREADS] : 0.0f;
#pragma unroll
      for (u32 j = 0; j < RUN; ++j)
        if (first + j * THREADS < size) visit(run[j], first + j * THREADS);
    }
  }

  DEVICE u64 own_best_below(u64 ceiling) const {
    u64 best = 0;
    each([&](float score, u32 token) {
      const u64 rank = rank_of(score, token);
      if (rank < ceiling) best = max(best, rank);
    });
    return best;
  }
};

// The largest value that at least k scores reach, where `count(value)` says how many do.
template <class Count>
DEVICE float kth_largest(u32 k, Count count) {
  u32 key = 0;
  for (u32 bit = 0x80000000u; bit; bit >>= 1)
    if (count(unordered(key | bit)) >= k) key |= bit;
  return key ? unordered(key) : -INFINITE;
}

// Writes the alternatives, and returns the logarithm of the softmax's denominator.
DEVICE float report_logprobs(const Arguments& a, const Row& row, const float* logits) {
  const Field field{logits, nullptr, a.width};
  u64 own = field.own_best_below(~0ull);
  u64 best = block_reduce(own, Max(), 0ull);
  const float peak = score_of(best);
  float sum = 0.0f;
  field.each([&](float logit, u32) { sum += logit > -INFINITE ? __expf(logit - peak) : 0.0f; });
  const float normaliser = peak + logf(block_reduce(sum, Sum(), 0.0f));
  for (u32 i = 0; i < row.top_logprobs; ++i) {
    if (threadIdx.x == 0) a.results[row.first_result + 1 + i] = {best ? token_of(best) : NONE, score_of(best) - normaliser};
    if (best && own == best) own = field.own_best_below(best);
    best = block_reduce(own, Max(), 0ull);
  }
  return normaliser;
}

// Applies the mask, biases and penalties, and finds this thread's best token.
DEVICE Field adjusted_scores(const Arguments& a, const Row& row, const float* logits, u64& own_best) {
  float* scores = a.scores + u64(blockIdx.x) * a.stride;
  Field field{logits, nullptr, row.vocabulary};
  if (row.adjustments || row.mask != NONE) {
    field.each([&](float logit, u32 token) {
      scores[token] = row.mask == NONE || __ldg(a.masks + row.mask + token / 32) >> token % 32 & 1 ? logit : -INFINITE;
    });
    __syncthreads();
    for (u32 i = threadIdx.x; i < row.adjustments; i += THREADS) {
      const TokenValue adjustment = a.adjustments[row.first_adjustment + i];
      if (adjustment.token < row.vocabulary) atomicAdd(scores + adjustment.token, adjustment.value);
    }
    __threadfence();
    __syncthreads();
    field.scores = scores;
  }
  if (!(row.flags & PENALISED)) {
    own_best = field.own_best_below(~0ull);
    return field;
  }
  const u32* counts = a.counts + u64(row.slot) * a.stride;
  own_best = 0;
  // Four tokens a load, since a store between two loads would make the second wait.
  for (u32 first = threadIdx.x * 4; first < row.vocabulary; first += THREADS * 4) {
    const float4 before = *reinterpret_cast<const float4*>(field.scores + first);
    const uint4 seen = *reinterpret_cast<const uint4*>(counts + first);
    const auto penalise = [&](float score, u32 count, u32 token) {
      for (u32 i = 0; i < row.uncounted; ++i) count += a.adjustments[row.first_adjustment + row.adjustments + i].token == token;
      if (count) score = score > 0.0f ? score / row.repetition : score * row.repetition;
      if (count & ~IN_PROMPT) score -= row.presence + row.frequency * float(count & ~IN_PROMPT);
      if (token < row.vocabulary) own_best = max(own_best, rank_of(score, token));
      return score;
    };
    *reinterpret_cast<float4*>(scores + first) =
        make_float4(penalise(before.x, seen.x, first), penalise(before.y, seen.y, first + 1),
                    penalise(before.z, seen.z, first + 2), penalise(before.w, seen.w, first + 3));
  }
  __syncthreads();
  return Field{scores, nullptr, row.vocabulary};
}

// Returns the lowest score that top-k keeps, and shortens the field to a list where it can.
DEVICE float apply_top_k(Field& field, u32 k, float own_peak, float floor) {
  __shared__ TokenValue candidates[MAX_CANDIDATES];
  __shared__ u32 found;
  if (threadIdx.x == 0) found = 0;
  // If k threads each hold a score this high, the k-th best is no lower.
  floor = fmaxf(floor, kth_largest(k, [&](float value) { return u32(__syncthreads_count(own_peak >= value)); }));
  field.each([&](float score, u32 token) {
    if (!(score >= floor)) return;
    const u32 index = atomicAdd(&found, 1);
    if (index < MAX_CANDIDATES) candidates[index] = {token, score};
  });
  __syncthreads();
  if (found <= MAX_CANDIDATES) field.list = candidates, field.size = found;
  return fmaxf(floor, kth_largest(k, [&](float value) {
    u32 count = 0;
    field.each([&](float score, u32) { count += score >= value; });
    return block_reduce(count, Sum(), 0u);
  }));
}

DEVICE u32 choose(const Arguments& a, const Row& row, const float* logits) {
  u64 own_best;
  Field field = adjusted_scores(a, row, logits, own_best);
  const float* scores = field.scores;
  const u64 best = block_reduce(own_best, Max(), 0ull);
  const float peak = score_of(best);
  if (row.inverse_temperature == 0.0f || fabsf(peak) == INFINITE) return token_of(best);

  float floor = peak - row.min_p_gap;
  if (row.top_k) floor = apply_top_k(field, row.top_k, score_of(own_best), floor);
  const auto mass = [&](float score) { return u64(__expf((score - peak) * row.inverse_temperature) * 0x1p40f); };
  // Top-p needs no sort: if the winner lies outside the nucleus, so does every token that scores no higher.
  for (u64 total = 0;;) {
    u64 winner = 0, kept = 0;
    field.each([&](float score, u32 token) {
      if (!(score >= floor)) return;
      kept += mass(score);
      winner = max(winner, rank_of((score - peak) * row.inverse_temperature + gumbel(row.noise_key, token), token));
    });
    const u32 token = token_of(block_reduce(winner, Max(), 0ull));
    const float level = scores[token];
    if (row.top_p >= 1.0f || !(level < peak)) return token;
    if (total == 0) total = block_reduce(kept, Sum(), 0ull);
    u64 above = 0;
    field.each([&](float score, u32) { above += score > level ? mass(score) : 0; });
    if (double(block_reduce(above, Sum(), 0ull)) < double(row.top_p) * double(total)) return token;
    floor = nextafterf(level, INFINITE);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sample_general(const Arguments a) {
  let_next_kernel_start();
  const Row row = a.rows[blockIdx.x];
  await_inputs();
  if (!(row.flags & GENERAL)) return;
  const float* logits = a.logits + u64(blockIdx.x) * a.stride;
  const float normaliser = row.top_logprobs == NONE ? 0.0f : report_logprobs(a, row, logits);
  const u32 token = row.forced == NONE ? choose(a, row, logits) : row.forced;
  if (threadIdx.x == 0) record(a, row, token, row.top_logprobs == NONE ? 0.0f : logits[token] - normaliser);
}

struct CountArguments {
  u32* counts;
  const u32* tokens;  // the prompt, then what was generated
  u32 prompt_length, length, width;
};

extern "C" __global__ void count_tokens(const CountArguments a) {
  await_inputs();
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= a.length || a.tokens[i] >= a.width) return;
  if (i < a.prompt_length) atomicOr(a.counts + a.tokens[i], IN_PROMPT);
  else atomicAdd(a.counts + a.tokens[i], 1u);
}
