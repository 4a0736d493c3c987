// The grouped products of experts on Hopper: out[pairs, outputs] = input[pairs, columns] weights[slot]^T. The weights
// are the 64-row side of each warpgroup's product, so the token side can be as narrow as a tile needs. With up to 64
// TOKENS a tile it is bound by reading weights. With 256 it is bound by the tensor cores, and two blocks share a tile,
// each fetching half of its tokens for both.
//
// Blocks stay resident and take tasks in turn; their copies run ahead into the next task.
#include "experts.cuh"
#include "hopper.cuh"

constexpr bool LARGE = TOKENS == 256;
constexpr u32 CONSUMERS = 256, THREADS = CONSUMERS + (LARGE ? 128 : 64), BLOCKS = LARGE ? 2 : 1;
constexpr u32 WEIGHT_BYTES = TILE_ROWS * 128, STAGE_BYTES = WEIGHT_BYTES + TOKENS * 128, BOX_BYTES = BOX_TOKENS * 128;

struct Arguments {
  TensorMap weights, input;
  ExpertProduct product;
};

struct Ring {
  Barrier *filled, *vacated;
  u32 memory, stage = 0, parity = 0;

  DEVICE u32 address() const { return memory + stage * STAGE_BYTES; }
  DEVICE void await_room() const { vacated[stage].wait(parity ^ 1); }

  DEVICE void step() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void vacate_previous() const {
    Barrier& barrier = vacated[stage ? stage - 1 : STAGES - 1];
    if (LARGE && threadIdx.x % 32 < 2) barrier.arrive_in_block(threadIdx.x % 2);
    if (!LARGE && threadIdx.x % 32 == 0) barrier.arrive();
  }
};

DEVICE u32 boxes_of(const Tile& tile) { return (tile.tokens + BOX_TOKENS - 1) / BOX_TOKENS; }

DEVICE void copy_weights(const Arguments& a, Ring ring) {
  a.product.each_task<BLOCKS>([&](const Tile& tile, u32 first_row) {
    const u64 policy = cache_policy(tile.alone);
    for (u32 column = 0; column < a.product.columns; column += 64, ring.step()) {
      ring.await_room();
      ring.filled[ring.stage].arrive_expecting(WEIGHT_BYTES);
      a.weights.copy_box(ring.address(), column, tile.slot * a.product.slot_rows + first_row, ring.filled[ring.stage], policy);
    }
  });
  // The block must outlive its partner's last arrivals.
  for (u32 i = 0; LARGE && i < STAGES; ++i, ring.step()) ring.await_room();
}

DEVICE void copy_tokens(const Arguments& a, Ring ring) {
  const u64 policy = cache_policy(false);
  a.product.each_task<BLOCKS>([&](const Tile& tile, u32) {
    const u32 first = tile.row / a.product.pairs_an_input, boxes = boxes_of(tile);
    for (u32 column = 0; column < a.product.columns; column += 64, ring.step()) {
      ring.await_room();
      Barrier& filled = ring.filled[ring.stage];
      filled.arrive_expecting(boxes * BOX_BYTES);
      for (u32 box = blockIdx.x % BLOCKS; box < boxes; box += BLOCKS) {
        const u32 to = ring.address() + WEIGHT_BYTES + box * BOX_BYTES;
        if (LARGE) a.input.copy_box_to_pair(to, column, first + box * BOX_TOKENS, filled, policy);
        else a.input.copy_box(to, column, first + box * BOX_TOKENS, filled, policy);
      }
    }
  });
}

template <int WIDTH, int N>
DEVICE void multiply(const Arguments& a, Ring& ring, u32 group, float (&sums)[N]) {
  pin(sums);
  for (u32 column = 0; column < a.product.columns; column += 64, ring.step()) {
    const u64 weights = tile_descriptor(ring.address() + group * 64 * 128, 1024);
    const u64 tokens = tile_descriptor(ring.address() + WEIGHT_BYTES, 1024);
    ring.filled[ring.stage].wait(ring.parity);
    begin_products();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      if constexpr (N == 128) partial_product<WIDTH>(sums, advance(weights, 32 * k), advance(tokens, 32 * k), column + k > 0);
      else product(sums, advance(weights, 32 * k), advance(tokens, 32 * k), column + k > 0);
    }
    commit_products();
    await_products<1>();
    if (column > 0) ring.vacate_previous();
  }
  await_products<0>();
  pin(sums);
  ring.vacate_previous();
}

template <int BOXES = 1, int N>
DEVICE void multiply_boxes(const Arguments& a, Ring& ring, u32 group, u32 boxes, float (&sums)[N]) {
  if constexpr (LARGE && BOXES < TOKENS / BOX_TOKENS) {
    if (boxes == BOXES) multiply<BOXES * BOX_TOKENS>(a, ring, group, sums);
    else multiply_boxes<BOXES + 1>(a, ring, group, boxes, sums);
  } else {
    multiply<TOKENS>(a, ring, group, sums);
  }
}

// A thread has many tokens of one output, so a warpgroup turns 128 tokens at a time in `room`, to write whole rows.
template <bool GATED, int N>
DEVICE void write_turned(const ExpertProduct& a, const Tile& tile, u32 first_row, u32 group, char* room, const float (&sums)[N]) {
  // A chunk is eight outputs of one token.
  constexpr u32 CHUNKS = GATED ? 4 : 8, AT_ONCE = GATED ? 32 : 16;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const auto place = [](u32 token, u32 chunk) { return token * 128 + (chunk ^ token % 8) * 16; };
#pragma unroll
  for (u32 first = 0; first < 2 * N; first += 128) {
    if (first >= tile.tokens) break;
    sync_threads(1 + group, 128);
#pragma unroll
    for (u32 start = 0; start < 128; start += AT_ONCE) {
      if (first + start >= tile.tokens) break;
      const float* values = sums + (first + start) / 2;
      u32 matrices[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        matrices[i] = GATED ? pack(silu(values[4 * i]) * values[4 * i + 2], silu(values[4 * i + 1]) * values[4 * i + 3])
                            : pack(values[2 * i], values[2 * i + 1]);
      const u32 offset = GATED ? place(start + lane, warp) : place(start + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
      store_transposed(shared_address(room) + offset, matrices);
    }
    sync_threads(1 + group, 128);
    const u32 chunk = threadIdx.x % CHUNKS, output = (first_row + group * 64) / (GATED ? 2 : 1) + chunk * 8;
#pragma unroll
    for (u32 pass = 0; pass < CHUNKS; ++pass) {
      const u32 token = pass * (128 / CHUNKS) + threadIdx.x % 128 / CHUNKS;
      if (first + token < tile.tokens && output < a.outputs)
        *reinterpret_cast<uint4*>(a.out + u64(tile.row + first + token) * a.out_stride + output) =
            *reinterpret_cast<const uint4*>(room + place(token, chunk));
    }
  }
}

// The gated product lets the down product start only after its own wait. So the tiles are complete when that starts,
// and it can fetch weights while its input is still being computed.
template <bool GATED>
DEVICE void run(const Arguments& a) {
  __shared__ Barrier filled[STAGES], vacated[STAGES];
  char* memory = aligned_shared();
  if (threadIdx.x < STAGES) {
    filled[threadIdx.x].init(2);
    vacated[threadIdx.x].init(BLOCKS * CONSUMERS / 32);
    publish_shared();
    a.weights.prefetch(), a.input.prefetch();
  }
  if (LARGE) sync_cluster();
  else __syncthreads();
  Ring ring{filled, vacated, shared_address(memory)};
  const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), group = warp / 4;
  if (GATED || warp != CONSUMERS / 32) await_inputs();

  if (group == 2) {
    if (LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == CONSUMERS) {
      copy_weights(a, ring);
      let_next_kernel_start();
    }
    if (threadIdx.x == CONSUMERS + 32) copy_tokens(a, ring);
  } else {
    if (LARGE) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    float sums[TOKENS / 2];
    a.product.each_task<BLOCKS>([&](const Tile& tile, u32 first_row) {
      multiply_boxes(a, ring, group, __shfl_sync(WHOLE_WARP, boxes_of(tile), 0), sums);
      if (LARGE) write_turned<GATED>(a.product, tile, first_row, group, memory + STAGES * STAGE_BYTES + group * 128 * 128, sums);
      else a.product.write<GATED>(tile, first_row, sums);
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, LARGE ? 1 : 2) experts_gated(const __grid_constant__ Arguments a) { run<true>(a); }
extern "C" __global__ void __launch_bounds__(THREADS, LARGE ? 1 : 2) experts_down(const __grid_constant__ Arguments a) { run<false>(a); }
