// The gated delta net over a prompt, 64 tokens at a time. With g the logarithm of the decay since the chunk began, and
// S the state at that point:
//
//   F[i, j] = exp(g[i] - g[j]) for j <= i          T = (1 + below_diagonal(b K K' * F))^-1 b        P = Q K' * F
//   N = T (V - exp(g) K S)        out = exp(g) Q S + P N        S = exp(g[63]) S + K' (exp(g[63] - g) N)
//
// `convolve` and `solve` (T and P) take all chunks at once, and so does `gate_heads`; they are bound by memory
// bandwidth. Only `scan` goes from chunk to chunk, and is bound by the latency of its products.
#include "delta.cuh"

constexpr int PIECE = 16;

// A chunk's rows in shared memory. Eight more elements a row spread `ldmatrix` over all banks.
template <int WIDTH>
struct Tile {
  static constexpr int ROW_BYTES = 2 * WIDTH + 16, BYTES = CHUNK * ROW_BYTES;
  u32 address;

  // Zeros beyond the chunk's end.
  template <int THREADS>
  DEVICE void fetch(const element* from, u32 stride, const Chunk& chunk) const {
    from += chunk.row * stride;
#pragma unroll
    for (u32 first = 0; first < CHUNK * WIDTH / 8; first += THREADS) {
      const u32 i = first + threadIdx.x, row = i / (WIDTH / 8), column = i % (WIDTH / 8) * 8;
      const bool present = row < chunk.rows;
      if (i < CHUNK * WIDTH / 8) copy_async(address + row * ROW_BYTES + 2 * column, from + (present ? row * stride + column : 0), present);
    }
  }

  // The address that this lane gives for the 16 x 16 block (down, across), with its quarters in one of two orders.
  DEVICE u32 by_columns(int down, int across) const {
    return address + (16 * down + threadIdx.x % 16) * ROW_BYTES + 32 * across + threadIdx.x % 32 / 16 * 16;
  }
  DEVICE u32 by_rows(int down, int across) const {
    return address + (16 * down + threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8) * ROW_BYTES + 32 * across + threadIdx.x / 8 % 2 * 16;
  }
};

// The grid is (piece of a chunk, run of channels), and a thread takes 8 channels through a piece.
extern "C" __global__ void __launch_bounds__(128) convolve(const Arguments a) {
  let_next_kernel_start();
  const DeltaChunk chunk = a.chunks[blockIdx.x / (CHUNK / PIECE)];
  const DeltaSpan span = a.spans[chunk.span];
  const int first = chunk.first_token + blockIdx.x % (CHUNK / PIECE) * PIECE, wanted = (blockIdx.y * 128 + threadIdx.x) * 8;
  if (first >= span.tokens) return;
  const int channel = min(wanted, CHANNELS - 8);
  Packed<8> weights[TAPS], inputs[PIECE + TAPS - 1];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) weights[tap] = Packed<8>::load(a.convolution + tap * CHANNELS + channel);
  await_inputs();
  const auto input = [&](int token) { return Packed<8>::load(a.projected + u64(span.row + token) * IN_STRIDE + channel); };
#pragma unroll
  for (int i = 0; i < PIECE + TAPS - 1; ++i) {
    const int token = first + i + 1 - TAPS;
    if (i >= TAPS - 1 || token >= 0) inputs[i] = input(min(token, span.tokens - 1));
    else inputs[i] = span.position + token < 0 ? Packed<8>{} : Packed<8>::load(ring_row(a, span, span.position + token) + channel);
  }
#pragma unroll
  for (int i = 0; i < PIECE; ++i) {
    float y[8] = {}, squares = 0.0f;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) y[j] += weights[tap][j] * inputs[i + tap][j];
      y[j] = silu(y[j]), squares += y[j] * y[j];
    }
    squares = warp_reduce<KEY_SIZE / 8>(squares, Sum()) + LENGTH_EPSILON;
    const float scale = channel < 2 * KEYS_WIDTH ? rsqrtf(channel < KEYS_WIDTH ? squares * KEY_SIZE : squares) : 1.0f;
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] *= scale;
    if (first + i < span.tokens && wanted == channel) Packed<8>::store(a.mixed + u64(span.row + first + i) * CHANNELS + channel, y);
  }
  // Only the first piece reads the ring, so it may also leave the span's last tokens there.
  if (first == 0 && wanted == channel)
    for (int token = max(0, span.tokens + 1 - TAPS); token < span.tokens; ++token)
      *reinterpret_cast<Packed<8>*>(ring_row(a, span, span.position + token) + channel) = input(token);
}

// The grid is (value head, chunk). Four warps take 16 rows of the products each, and then two solve for a column a lane.
extern "C" __global__ void __launch_bounds__(128) solve(const Arguments a) {
  constexpr int LOWER_STRIDE = CHUNK + 4;
  extern __shared__ __align__(16) char memory[];
  __shared__ float fading[CHUNK], beta[CHUNK];
  let_next_kernel_start();
  const DeltaChunk place = a.chunks[blockIdx.y];
  const Chunk chunk(a.spans[place.span], place.first_token);
  const int head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Tile<KEY_SIZE> queries{shared_address(memory)}, keys{queries.address + queries.BYTES};
  await_inputs();
  queries.fetch<128>(a.mixed + head / SHARING * KEY_SIZE, CHANNELS, chunk);
  keys.fetch<128>(a.mixed + KEYS_WIDTH + head / SHARING * KEY_SIZE, CHANNELS, chunk);
  commit_copies();
  if (warp == 0) {
    const auto own = [&](int token) { return token < chunk.rows ? log_decay(a, chunk.row + token, head) : 0.0f; };
    const float second = own(2 * lane + 1);
    float sum = own(2 * lane) + second;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    fading[2 * lane] = sum - second, fading[2 * lane + 1] = sum;
  } else if (warp >= 2) {
    const int token = threadIdx.x - CHUNK;
    beta[token] = token < chunk.rows ? strength(a, chunk.row + token, head) : 0.0f;
  }
  await_copies<0>();
  __syncthreads();
  if (threadIdx.x < chunk.rows) a.fading[(chunk.row + threadIdx.x) * VALUE_HEADS + head] = fading[threadIdx.x];

  float by_query[CHUNK / 2] = {}, by_key[CHUNK / 2] = {};
#pragma unroll
  for (int k = 0; k < KEY_SIZE / 16; ++k) {
    u32 query[4], key[4], other[4];
    load_fragments(query, queries.by_columns(warp, k));
    load_fragments(key, keys.by_columns(warp, k));
#pragma unroll
    for (int n = 0; n < CHUNK / 16; ++n) {
      if (n > warp) break;
      load_fragments(other, keys.by_rows(n, k));
      multiply(by_query + 8 * n, query, other), multiply(by_key + 8 * n, key, other);
    }
  }
  __syncthreads();
  float* transposed_lower = reinterpret_cast<float*>(memory);
  element* solved = a.solved + chunk.row * SOLVED_STRIDE + head * 2 * CHUNK;
#pragma unroll
  for (int i = 0; i < CHUNK / 2; i += 2) {
    const int row = warp * 16 + lane / 4 + 8 * half_of(i), column = column_of(i);
    float faded[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      faded[j] = column + j <= row ? __expf(fading[row] - fading[column + j]) : 0.0f;
      transposed_lower[(column + j) * LOWER_STRIDE + row] = beta[row] * faded[j] * by_key[i + j];
    }
    if (row < chunk.rows) *reinterpret_cast<u32*>(solved + row * SOLVED_STRIDE + CHUNK + column) = pack(faded[0] * by_query[i], faded[1] * by_query[i + 1]);
  }
  __syncthreads();
  if (threadIdx.x >= CHUNK) return;
  float column[CHUNK];
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) column[i] = i == threadIdx.x ? beta[threadIdx.x] : 0.0f;
#pragma unroll
  for (int j = 0; j < CHUNK; ++j) {
    if (j < chunk.rows) solved[j * SOLVED_STRIDE + threadIdx.x] = narrow(column[j]);
#pragma unroll
    for (int i = (j + 1) / 4 * 4; i < CHUNK; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(transposed_lower + j * LOWER_STRIDE + i);
      const float lower[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (i + k > j) column[i + k] -= lower[k] * column[j];
    }
  }
}

// One chunk's inputs to `scan`.
struct Stage {
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int BYTES = 2 * Tile<KEY_SIZE>::BYTES + Tile<2 * CHUNK>::BYTES + Tile<16 * WARPS>::BYTES + 4 * CHUNK;
  Tile<KEY_SIZE> queries, keys;
  Tile<2 * CHUNK> solved;
  Tile<16 * WARPS> values;
  const float* fading;

  DEVICE Stage(const char* memory)
      : queries{shared_address(memory)}, keys{queries.address + queries.BYTES}, solved{keys.address + keys.BYTES},
        values{solved.address + solved.BYTES}, fading(reinterpret_cast<const float*>(memory + BYTES - 4 * CHUNK)) {}

  DEVICE void fetch(const Arguments& a, const Chunk& chunk, int first_value) const {
    const int head = first_value / VALUE_SIZE;
    queries.fetch<THREADS>(a.mixed + head / SHARING * KEY_SIZE, CHANNELS, chunk);
    keys.fetch<THREADS>(a.mixed + KEYS_WIDTH + head / SHARING * KEY_SIZE, CHANNELS, chunk);
    solved.fetch<THREADS>(a.solved + head * 2 * CHUNK, SOLVED_STRIDE, chunk);
    values.fetch<THREADS>(a.mixed + 2 * KEYS_WIDTH + first_value, CHANNELS, chunk);
    for (int token = threadIdx.x; token < CHUNK; token += THREADS)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                   ::"r"(shared_address(fading + token)), "l"(a.fading + (chunk.row + min(token, chunk.rows - 1)) * VALUE_HEADS + head) : "memory");
    commit_copies();
  }
};

// Everything is transposed here: a warp's 16 values are the rows of each product, so no warp needs another's results.
DEVICE void advance(const Stage& stage, StatePart& state, element* out, int rows) {
  constexpr int BLOCKS = CHUNK / 16;
  const auto fading_at = [&](int i) { return *reinterpret_cast<const float2*>(stage.fading + column_of(i)); };
  float by_key[CHUNK / 2] = {}, result[CHUNK / 2] = {}, change[CHUNK / 2] = {};
  u32 left[4], right[4];
#pragma unroll
  for (int k = 0; k < KEY_SIZE / 16; ++k) {
    pack_block(left, state.values + 8 * k);
#pragma unroll
    for (int n = 0; n < BLOCKS; ++n) {
      load_fragments(right, stage.keys.by_rows(n, k));
      multiply(by_key + 8 * n, left, right);
      load_fragments(right, stage.queries.by_rows(n, k));
      multiply(result + 8 * n, left, right);
    }
  }
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) {
    load_transposed_fragments(left, stage.values.by_rows(k, threadIdx.x / 32));
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int i = 8 * k + 2 * part;
      const float2 value = unpack(left[part]), fading = fading_at(i), kept = make_float2(__expf(fading.x), __expf(fading.y));
      left[part] = pack(value.x - kept.x * by_key[i], value.y - kept.y * by_key[i + 1]);
      result[i] *= kept.x, result[i + 1] *= kept.y;
    }
#pragma unroll
    for (int n = k; n < BLOCKS; ++n) {
      load_fragments(right, stage.solved.by_rows(n, k));
      multiply(change + 8 * n, left, right);
    }
  }
  const float last = stage.fading[CHUNK - 1], kept = __expf(last);
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 2; ++i) state.values[i] *= kept;
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) {
    pack_block(left, change + 8 * k);
#pragma unroll
    for (int n = k; n < BLOCKS; ++n) {
      load_fragments(right, stage.solved.by_rows(n, BLOCKS + k));
      multiply(result + 8 * n, left, right);
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int i = 8 * k + 2 * part;
      const float2 fading = fading_at(i);
      left[part] = pack(change[i] * __expf(last - fading.x), change[i + 1] * __expf(last - fading.y));
    }
#pragma unroll
    for (int n = 0; n < KEY_SIZE / 16; ++n) {
      load_transposed_fragments(right, stage.keys.by_columns(k, n));
      multiply(state.values + 8 * n, left, right);
    }
#pragma unroll
    for (int i = 8 * k; i < 8 * k + 8; i += 2) {
      u32 pair;
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pack(result[i], result[i + 1])));
      const int token = i / 4 * 8 + threadIdx.x % 32 / 4;
      if (token < rows) *reinterpret_cast<u32*>(out + token * OUT_STRIDE + 8 * half_of(i) + threadIdx.x % 4 * 2) = pair;
    }
  }
}

// The grid is (run of 16 * WARPS values, span). With two STAGES, the next chunk is copied while one is used.
extern "C" __global__ void __launch_bounds__(Stage::THREADS) scan(const Arguments a) {
  extern __shared__ __align__(16) char memory[];
  const DeltaSpan span = a.spans[blockIdx.y];
  const int first_value = blockIdx.x * 16 * WARPS, own_value = first_value + threadIdx.x / 32 * 16;
  StatePart state = StatePart::caught_up(a, span, own_value);
  const auto stage_of = [&](int token) { return Stage(memory + token / CHUNK % STAGES * Stage::BYTES); };
  const auto fetch = [&](int token) {
    if (token < span.tokens) stage_of(token).fetch(a, Chunk(span, token), first_value);
  };
  await_inputs();
  fetch(0);
  for (int token = 0; token < span.tokens; token += CHUNK) {
    const Chunk chunk(span, token);
    await_copies<0>();
    __syncthreads();
    if (STAGES == 2) fetch(token + CHUNK);
    advance(stage_of(token), state, a.out + chunk.row * OUT_STRIDE + own_value, chunk.rows);
    if (STAGES == 1) __syncthreads(), fetch(token + CHUNK);
  }
  let_next_kernel_start();
  state.store();
}

// The norm and the gate of each head, in place. The grid is as for `convolve`.
extern "C" __global__ void __launch_bounds__(128) gate_heads(const Arguments a) {
  constexpr int AT_ONCE = 4;
  let_next_kernel_start();
  const DeltaChunk chunk = a.chunks[blockIdx.x / (CHUNK / PIECE)];
  const DeltaSpan span = a.spans[chunk.span];
  const int first = chunk.first_token + blockIdx.x % (CHUNK / PIECE) * PIECE, wanted = (blockIdx.y * 128 + threadIdx.x) * 8;
  const int column = min(wanted, OUT_STRIDE - 8), end = min(first + PIECE, span.tokens);
  const auto weight = Packed<8>::load(a.norm + column % VALUE_SIZE);
  await_inputs();
  // Not in `scan`, where several blocks may read it.
  if (first == 0 && wanted == column && column % VALUE_SIZE == 0) log_of(a, span, column / VALUE_SIZE).settled = span.position + span.tokens;
  for (int token = first; token < end; token += AT_ONCE) {
    Packed<8> values[AT_ONCE] = {}, gates[AT_ONCE] = {};
    const auto is_own = [&](int i) { return token + i < end && wanted == column; };
    const u64 row = span.row + token;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (!is_own(i)) continue;
      values[i] = Packed<8>::load(a.out + (row + i) * OUT_STRIDE + column);
      gates[i] = Packed<8>::load(a.projected + (row + i) * IN_STRIDE + CHANNELS + column);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      float squares = 0.0f;
#pragma unroll
      for (int j = 0; j < 8; ++j) squares += values[i][j] * values[i][j];
      const float scale = rsqrtf(warp_reduce<VALUE_SIZE / 8>(squares, Sum()) / VALUE_SIZE + a.epsilon);
      if (is_own(i))
        values[i].store_each(a.out + (row + i) * OUT_STRIDE + column, [&](float x, int j) { return x * scale * weight[j] * silu(gates[i][j]); });
    }
  }
}
