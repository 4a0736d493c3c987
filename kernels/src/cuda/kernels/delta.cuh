// What the gated delta net's kernels share; `DeltaShape` has the formulas. Compiled for one KEY_HEADS, VALUE_HEADS,
// KEY_SIZE, VALUE_SIZE, TAPS, RING and LOGGED.
//
// A state has three parts:
// - Each value head's transposed matrix, in float32. A warp owns 16 values with all their keys, stored in the order of
//   its tensor-core accumulators, so both the chunked and the decoding kernel read them straight into place.
// - Each value head's log of the updates that its matrix still lacks. Decoding therefore writes a matrix only every
//   LOGGED tokens, and tokens that are taken back leave nothing to undo.
// - The convolution's ring [RING, CHANNELS], in which a token lies at its position modulo RING.
#pragma once
#include "warp_product.cuh"

constexpr int SHARING = VALUE_HEADS / KEY_HEADS, KEYS_WIDTH = KEY_HEADS * KEY_SIZE, OUT_STRIDE = VALUE_HEADS * VALUE_SIZE;
constexpr int CHANNELS = 2 * KEYS_WIDTH + OUT_STRIDE, STRENGTHS = CHANNELS + OUT_STRIDE, STEPS = STRENGTHS + VALUE_HEADS;
constexpr int IN_STRIDE = (STEPS + VALUE_HEADS + 7) / 8 * 8;
constexpr float LENGTH_EPSILON = 1e-6f;

// S = decay S + key change'
struct alignas(16) LoggedUpdate {
  float key[KEY_SIZE], change[VALUE_SIZE], decay;
};

struct Log {
  int settled;  // the tokens that the matrix holds
  LoggedUpdate updates[LOGGED];

  DEVICE int pending(int position) const { return position ? min(max(position - settled, 0), LOGGED) : 0; }
};

constexpr u64 MATRIX_BYTES = u64(OUT_STRIDE) * KEY_SIZE * 4, RING_OFFSET = MATRIX_BYTES + VALUE_HEADS * sizeof(Log);
constexpr u64 STATE_BYTES = RING_OFFSET + RING * CHANNELS * 2;

// No tokens: padding.
struct alignas(16) DeltaSpan {
  int row, tokens, position, state;
};

struct alignas(8) DeltaChunk {
  int span, first_token;
};

constexpr int CHUNK = 64, SOLVED_STRIDE = VALUE_HEADS * 2 * CHUNK;

struct Chunk {
  u64 row;
  int rows;

  DEVICE Chunk(const DeltaSpan& span, int first_token) : row(span.row + first_token), rows(min(CHUNK, span.tokens - first_token)) {}
};

struct Arguments {
  const element* projected;
  char* pool;
  element* out;
  const element *convolution, *norm;
  const float* decay;
  const DeltaSpan* spans;
  const DeltaChunk* chunks;
  element* mixed;   // [row, CHANNELS], after the convolution
  element* solved;  // [row, value head, two rows of 64]
  float* fading;    // [row, value head]: the logarithm of the decay since the chunk began
  float epsilon;
};

DEVICE element* ring_row(const Arguments& a, const DeltaSpan& span, int position) {
  return reinterpret_cast<element*>(a.pool + span.state * STATE_BYTES + RING_OFFSET) + position % RING * CHANNELS;
}

DEVICE Log& log_of(const Arguments& a, const DeltaSpan& span, int head) {
  return reinterpret_cast<Log*>(a.pool + span.state * STATE_BYTES + MATRIX_BYTES)[head];
}

DEVICE float log_decay(const Arguments& a, u64 row, int head) {
  const float step = widen(a.projected[row * IN_STRIDE + STEPS + head]) + a.decay[VALUE_HEADS + head];
  // Far below where the exponential is zero, and small enough that a chunk's sums keep their precision.
  return fmaxf(-a.decay[head] * (step > 20.0f ? step : log1pf(__expf(step))), -64.0f);
}

DEVICE float strength(const Arguments& a, u64 row, int head) { return sigmoid(widen(a.projected[row * IN_STRIDE + STRENGTHS + head])); }

// A lane's value i belongs to the warp's value lane / 4 + 8 * half_of(i), and to key column_of(i).
struct StatePart {
  float values[KEY_SIZE / 2];
  float4* home;

  DEVICE StatePart(const Arguments& a, const DeltaSpan& span, int first_value) {
    home = reinterpret_cast<float4*>(a.pool + span.state * STATE_BYTES) + first_value * (KEY_SIZE / 4) + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < KEY_SIZE / 2; i += 4) {
      const float4 four = span.position ? __ldcs(home + 8 * i) : make_float4(0, 0, 0, 0);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  static DEVICE StatePart caught_up(const Arguments& a, const DeltaSpan& span, int first_value) {
    StatePart state(a, span, first_value);
    const Log& log = log_of(a, span, first_value / VALUE_SIZE);
    state.catch_up(log.updates, log.pending(span.position), first_value % VALUE_SIZE);
    return state;
  }

  // `first_value` counts within the head.
  DEVICE void catch_up(const LoggedUpdate* updates, int count, int first_value) {
    if (count == 0) return;
    float kept = 1.0f;
    for (int j = 0; j < count; ++j) kept *= updates[j].decay;
#pragma unroll
    for (int i = 0; i < KEY_SIZE / 2; ++i) values[i] *= kept;
    kept = 1.0f;
    for (int j = count - 1; j >= 0; kept *= updates[j--].decay) {
      const float* changes = updates[j].change + first_value + threadIdx.x % 32 / 4;
      const float change[2] = {kept * changes[0], kept * changes[8]};
#pragma unroll
      for (int i = 0; i < KEY_SIZE / 2; i += 2) {
        const float2 key = *reinterpret_cast<const float2*>(updates[j].key + column_of(i));
        values[i] += key.x * change[half_of(i)], values[i + 1] += key.y * change[half_of(i)];
      }
    }
  }

  DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < KEY_SIZE / 2; i += 4) __stcs(home + 8 * i, make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]));
  }
};
