// `scan` of `delta_chunks.cu` on Hopper, for keys of 128. The grid is (run of 64 values, span). One warpgroup keeps those
// values' state in its registers and multiplies. The other brings the coming chunks and writes the finished ones, since
// the kernel is bound by the delay from one chunk to the next.
#include "delta.cuh"
#include "hopper.cuh"

constexpr int GROUP = 128, STAGES = 3, VALUES = 64, BLOCKS = CHUNK / 16;
// Queries, keys and the solved rows are swizzled tiles, 128 wide. Eight more elements a row spread the values over all banks.
constexpr u32 EIGHT_ROWS = 2048, TILE_BYTES = CHUNK / 8 * EIGHT_ROWS, VALUE_ROW_BYTES = 2 * VALUES + 16;
static_assert(KEY_SIZE == 128 && VALUE_SIZE % VALUES == 0);

struct alignas(1024) Stage {
  char queries[TILE_BYTES], keys[TILE_BYTES], solved[TILE_BYTES];
  char values[CHUNK * VALUE_ROW_BYTES];  // and then the results
  float since_start[CHUNK], until_end[CHUNK];  // what is kept of the state
};

// Zeros beyond the chunk's end: the rows there are another sequence's.
DEVICE void fetch_tile(char* tile, const element* from, u32 stride, const Chunk& chunk) {
  const u32 first_row = threadIdx.x % GROUP / 16, run = threadIdx.x % 16;
  const u32 to = shared_address(tile) + run / 8 * 1024 + first_row * 128 + (run ^ first_row) % 8 * 16;
  from += chunk.row * stride + run * 8;
#pragma unroll
  for (u32 i = 0; i < CHUNK / 8; ++i) {
    const u32 row = first_row + 8 * i;
    copy_async(to + i * EIGHT_ROWS, from + (row < chunk.rows ? row * stride : 0), row < chunk.rows);
  }
}

// Calls visit(place in the stage, row, column) for this thread's runs of eight values.
template <class Visit>
DEVICE void each_value_run(Stage& stage, Visit visit) {
#pragma unroll
  for (u32 i = 0; i < CHUNK * VALUES / 8 / GROUP; ++i) {
    const u32 row = threadIdx.x % GROUP / 8 + 16 * i, column = threadIdx.x % 8 * 8;
    visit(stage.values + row * VALUE_ROW_BYTES + 2 * column, row, column);
  }
}

DEVICE void carry(const Arguments& a, const DeltaSpan& span, Stage* stages, Barrier* filled, Barrier* finished) {
  const int first_value = blockIdx.x * VALUES, head = first_value / VALUE_SIZE, chunks = (span.tokens + CHUNK - 1) / CHUNK;
  const int token = threadIdx.x % CHUNK;
  const auto fading_at = [&](int index) { return a.fading[u64(span.row + min(index, span.tokens - 1)) * VALUE_HEADS + head]; };
  for (int number = 0; number < chunks + STAGES; ++number) {
    Stage& stage = stages[number % STAGES];
    const float own = fading_at(number * CHUNK + token), last = fading_at(number * CHUNK + CHUNK - 1);
    if (number >= STAGES) {
      const Chunk done(span, (number - STAGES) * CHUNK);
      finished[number % STAGES].wait((number / STAGES - 1) % 2);
      each_value_run(stage, [&](const char* place, u32 row, u32 column) {
        if (row < done.rows) *reinterpret_cast<uint4*>(a.out + (done.row + row) * OUT_STRIDE + first_value + column) = *reinterpret_cast<const uint4*>(place);
      });
    }
    if (number >= chunks) continue;
    const Chunk chunk(span, number * CHUNK);
    fetch_tile(stage.keys, a.mixed + KEYS_WIDTH + head / SHARING * KEY_SIZE, CHANNELS, chunk);
    fetch_tile(stage.queries, a.mixed + head / SHARING * KEY_SIZE, CHANNELS, chunk);
    fetch_tile(stage.solved, a.solved + head * 2 * CHUNK, SOLVED_STRIDE, chunk);
    each_value_run(stage, [&](const char* place, u32 row, u32 column) {
      const bool present = row < chunk.rows;
      copy_async(shared_address(place), a.mixed + (chunk.row + (present ? row : 0)) * CHANNELS + 2 * KEYS_WIDTH + first_value + column, present);
    });
    filled[number % STAGES].arrive_after_copies();
    if (threadIdx.x % GROUP < CHUNK) stage.since_start[token] = __expf(own);
    else stage.until_end[token] = __expf(last - own);
    filled[number % STAGES].arrive();
  }
}

// Everything is transposed: the values are the rows of each product, so the left side is always in registers.
DEVICE void advance_state(Stage& stage, float (&state)[KEY_SIZE / 2]) {
  const auto tile = [](const char* start) { return tile_descriptor(shared_address(start), EIGHT_ROWS); };
  const auto columns = [](u64 descriptor, int block) { return advance(descriptor, block / 4 * 1024 + block % 4 * 32); };
  const auto pair_at = [](const float* factors, int i) { return *reinterpret_cast<const float2*>(factors + column_of(i)); };
  const u32 lane = threadIdx.x % 32;
  const u32 own_values = shared_address(stage.values) + (lane % 8 + lane / 16 * 8) * VALUE_ROW_BYTES + threadIdx.x / 32 * 32 + lane / 8 % 2 * 16;
  float by_key[CHUNK / 2], result[CHUNK / 2], change[CHUNK / 2];
  u32 packed_state[KEY_SIZE / 4], left[CHUNK / 4], faded[CHUNK / 4];

#pragma unroll
  for (int i = 0; i < KEY_SIZE / 4; ++i) packed_state[i] = pack(state[2 * i], state[2 * i + 1]);
  const float kept_throughout = stage.since_start[CHUNK - 1];
#pragma unroll
  for (int i = 0; i < KEY_SIZE / 2; ++i) state[i] *= kept_throughout;
  pin(state);
  pin_operands(packed_state);
  begin_products();
#pragma unroll
  for (int k = 0; k < KEY_SIZE / 16; ++k) product_by_rows(by_key, packed_state + 4 * k, columns(tile(stage.keys), k), k > 0);
  commit_products();
#pragma unroll
  for (int k = 0; k < KEY_SIZE / 16; ++k) product_by_rows(result, packed_state + 4 * k, columns(tile(stage.queries), k), k > 0);
  commit_products();

  float2 kept[CHUNK / 8];
#pragma unroll
  for (int i = 0; i < CHUNK / 8; ++i) kept[i] = pair_at(stage.since_start, 4 * i);
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) load_transposed_fragments(reinterpret_cast<u32(&)[4]>(left[4 * k]), own_values + 16 * k * VALUE_ROW_BYTES);
  await_products<1>();
  pin(by_key);
#pragma unroll
  for (int i = 0; i < CHUNK / 4; ++i) {
    const float2 value = unpack(left[i]);
    left[i] = pack(value.x - kept[i / 2].x * by_key[2 * i], value.y - kept[i / 2].y * by_key[2 * i + 1]);
  }
  pin_operands(left);
  await_products<0>();
  pin(result);
  begin_products();
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) product_by_rows(change, left + 4 * k, columns(tile(stage.solved), k), k > 0);
  commit_products();

#pragma unroll
  for (int i = 0; i < CHUNK / 4; ++i) result[2 * i] *= kept[i / 2].x, result[2 * i + 1] *= kept[i / 2].y;
#pragma unroll
  for (int i = 0; i < CHUNK / 8; ++i) kept[i] = pair_at(stage.until_end, 4 * i);
  pin(result);
  await_products<0>();
  pin(change);
#pragma unroll
  for (int i = 0; i < CHUNK / 4; ++i) {
    left[i] = pack(change[2 * i], change[2 * i + 1]);
    faded[i] = pack(change[2 * i] * kept[i / 2].x, change[2 * i + 1] * kept[i / 2].y);
  }
  pin_operands(left), pin_operands(faded);
  begin_products();
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) product_by_rows(result, left + 4 * k, columns(tile(stage.solved), BLOCKS + k), true);
  commit_products();
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) product(state, faded + 4 * k, advance(tile(stage.keys), 2 * k * EIGHT_ROWS));
  commit_products();

  await_products<1>();
  pin(result);
#pragma unroll
  for (int k = 0; k < BLOCKS; ++k) {
    u32 block[4];
    pack_block(block, result + 8 * k);
    store_transposed(own_values + 16 * k * VALUE_ROW_BYTES, block);
  }
  await_products<0>();
  pin(state);
}

extern "C" __global__ void __launch_bounds__(2 * GROUP, 1) scan(const Arguments a) {
  __shared__ Barrier filled[STAGES], finished[STAGES];
  Stage* stages = reinterpret_cast<Stage*>(aligned_shared());
  const DeltaSpan span = a.spans[blockIdx.y];
  if (threadIdx.x < STAGES) filled[threadIdx.x].init(2 * GROUP), finished[threadIdx.x].init(GROUP);
  __syncthreads();
  if (__shfl_sync(WHOLE_WARP, threadIdx.x / GROUP, 0) == 1) {
    await_inputs();
    return carry(a, span, stages, filled, finished);
  }
  StatePart state = StatePart::caught_up(a, span, blockIdx.x * VALUES + threadIdx.x / 32 * 16);
  const int chunks = __shfl_sync(WHOLE_WARP, (span.tokens + CHUNK - 1) / CHUNK, 0);
  for (int number = 0; number < chunks; ++number) {
    filled[number % STAGES].wait(number / STAGES % 2);
    publish_shared();
    advance_state(stages[number % STAGES], state.values);
    finished[number % STAGES].arrive();
  }
  let_next_kernel_start();
  state.store();
}
