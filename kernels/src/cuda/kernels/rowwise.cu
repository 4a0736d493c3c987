// Operations on [rows, width] buffers whose row stride is a multiple of 8, with zeros in the padding.
// One block a row; all are bound by memory bandwidth.
#include "noise.cuh"

struct EmbedArguments {
  const element* table;
  const int* tokens;  // -1 - slot stands for that slot's last choice
  const u32* last_chosen;
  element* hidden;
  u32 first_token, table_rows, stride;
};

extern "C" __global__ void embed(const EmbedArguments a) {
  let_next_kernel_start();
  const int input = a.tokens[blockIdx.x];
  await_inputs();
  const u32 row = (input < 0 ? a.last_chosen[-1 - input] : u32(input)) - a.first_token;
  const uint4* from = reinterpret_cast<const uint4*>(a.table + u64(row) * a.stride);
  uint4* to = reinterpret_cast<uint4*>(a.hidden + u64(blockIdx.x) * a.stride);
  for (u32 i = threadIdx.x; i < a.stride / 8; i += blockDim.x)
    to[i] = row < a.table_rows ? from[i] : make_uint4(0, 0, 0, 0);
}

struct NormArguments {
  const element* hidden;
  const u32* rows;  // which row each block reads; null for its own
  const element* weight;
  element* out;
  u32 width, stride;
  float epsilon;
};

extern "C" __global__ void normalise(const NormArguments a) {
  let_next_kernel_start();
  const element* from = a.hidden + u64(a.rows ? a.rows[blockIdx.x] : blockIdx.x) * a.stride;
  const u32 first = threadIdx.x * 8, step = blockDim.x * 8;
  for (u32 i = first; i < a.stride; i += step) asm volatile("prefetch.global.L1 [%0];" ::"l"(a.weight + i));
  await_inputs();
  float squares = 0.0f;
#pragma unroll 4
  for (u32 i = first; i < a.stride; i += step) {
    const auto x = Packed<8>::load(from + i);
#pragma unroll
    for (int j = 0; j < 8; ++j) squares += x[j] * x[j];
  }
  const float scale = rsqrtf(block_reduce(squares, Sum(), 0.0f) / a.width + a.epsilon);
#pragma unroll 4
  for (u32 i = first; i < a.stride; i += step) {
    const auto x = Packed<8>::load(from + i), weight = Packed<8>::load(a.weight + i);
    float y[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] = x[j] * scale * weight[j];
    Packed<8>::store(a.out + u64(blockIdx.x) * a.stride + i, y);
  }
}

struct GateArguments {
  const element* gate_and_up;
  element* out;
  u32 width, in_stride, out_stride;
};

// blockIdx.y picks a run of 8 * blockDim.x columns.
extern "C" __global__ void gate(const GateArguments a) {
  let_next_kernel_start();
  await_inputs();
  const u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  if (column >= a.width) return;
  const element* from = a.gate_and_up + u64(blockIdx.x) * a.in_stride + column;
  float y[8];
  if (a.width % 8 == 0) {
    const auto gate = Packed<8>::load(from), up = Packed<8>::load(from + a.width);
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] = silu(gate[j]) * up[j];
  } else {
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] = column + j < a.width ? silu(widen(from[j])) * widen(from[a.width + j]) : 0.0f;
  }
  Packed<8>::store(a.out + u64(blockIdx.x) * a.out_stride + column, y);
}

struct JoinArguments {
  const float* parts;  // [rank, row, part_stride]
  float* whole;
  u32 part_width, part_stride, width, stride;
};

extern "C" __global__ void join_columns(const JoinArguments a) {
  let_next_kernel_start();
  await_inputs();
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= a.width) return;
  const u64 part_row = u64(column / a.part_width) * gridDim.x + blockIdx.x;
  a.whole[u64(blockIdx.x) * a.stride + column] = a.parts[part_row * a.part_stride + column % a.part_width];
}

struct RandomArguments {
  element* out;
  u64 seed, first_index, index_stride;
  u32 width, stride;
  float deviation;
};

extern "C" __global__ void fill_random(const RandomArguments a) {
  await_inputs();
  const u64 index = a.first_index + blockIdx.x * a.index_stride;
  for (u32 i = threadIdx.x; i < a.width; i += blockDim.x)
    a.out[u64(blockIdx.x) * a.stride + i] = narrow(a.deviation * normal(a.seed, index + i));
}
