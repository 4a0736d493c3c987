// Norms of [rows, width] buffers whose row stride is a multiple of 8, with zeros in the padding. One block a row; all
// are bound by memory bandwidth.
#include "common.cuh"

enum Kind : u32 { RMS, CENTRED, IDENTITY };

struct NormArguments {
  const element* hidden;
  const u32* rows;  // which row each block reads; null for its own
  const element *weight, *bias;
  element* out;
  u32 width, stride, out_stride;
  Kind kind;
  u32 adds;  // to what `out` holds
  float epsilon;
};

// Of one row, found by the whole block.
struct Moments {
  float mean, scale;

  DEVICE Moments(const NormArguments& a, const element* row) {
    const auto mean_of = [&](bool squared, float centre) {
      float sum = 0.0f;
#pragma unroll 4
      for (u32 i = threadIdx.x * 8; i < a.stride; i += blockDim.x * 8) {
        const auto x = Packed<8>::load(row + i);
#pragma unroll
        for (int j = 0; j < 8; ++j) sum += i + j < a.width ? (x[j] - centre) * (squared ? x[j] - centre : 1.0f) : 0.0f;
      }
      return block_reduce(sum, Sum(), 0.0f) / a.width;
    };
    mean = a.kind == CENTRED ? mean_of(false, 0.0f) : 0.0f;
    scale = a.kind == IDENTITY ? 1.0f : rsqrtf(mean_of(true, mean) + a.epsilon);
  }

  DEVICE float standardise(float x) const { return (x - mean) * scale; }
};

extern "C" __global__ void normalise(const NormArguments a) {
  let_next_kernel_start();
  const element* from = a.hidden + u64(a.rows ? a.rows[blockIdx.x] : blockIdx.x) * a.stride;
  element* to = a.out + u64(blockIdx.x) * a.out_stride;
  const u32 first = threadIdx.x * 8, step = blockDim.x * 8;
  if (a.kind != IDENTITY)
    for (u32 i = first; i < a.stride; i += step) asm volatile("prefetch.global.L1 [%0];" ::"l"(a.weight + i));
  await_inputs();
  const Moments moments(a, from);
#pragma unroll 4
  for (u32 i = first; i < a.stride; i += step) {
    const auto load_if = [&](bool wanted, const element* row) { return wanted ? Packed<8>::load(row + i) : Packed<8>{}; };
    const auto weight = load_if(a.kind != IDENTITY, a.weight), bias = load_if(a.bias, a.bias), old = load_if(a.adds, to);
    Packed<8>::load(from + i).store_each(to + i, [&](float x, int j) {
      return old[j] + (a.kind == IDENTITY ? x : moments.standardise(x) * weight[j] + bias[j]);
    });
  }
}

// Sums normalised rows in float32. Here `rows` holds each block's first row and its end, and `out` is [block, width].
extern "C" __global__ void sum_normalised(const NormArguments a) {
  await_inputs();
  float* sums = reinterpret_cast<float*>(a.out) + u64(blockIdx.x) * a.width;
  const u32 first = a.rows[2 * blockIdx.x], end = a.rows[2 * blockIdx.x + 1];
  for (u32 row = first; row < end; ++row) {
    const element* from = a.hidden + u64(row) * a.stride;
    const Moments moments(a, from);
    for (u32 i = threadIdx.x; i < a.width; i += blockDim.x) {
      float x = widen(from[i]);
      if (a.kind != IDENTITY) x = moments.standardise(x) * widen(a.weight[i]) + (a.bias ? widen(a.bias[i]) : 0.0f);
      sums[i] = x + (row == first ? 0.0f : sums[i]);
    }
  }
}

// A norm over several ranks' heads takes two launches, with a sum over the ranks between them. blockIdx.y picks the
// queries or the keys.
struct WideArguments {
  element* qkv;
  float* squares;  // [row, 8]
  const element* weights[2];
  u32 first_columns[2], widths[2];
  float shares[2], epsilons[2];
  u32 stride;
};

DEVICE element* wide_row(const WideArguments& a) { return a.qkv + u64(blockIdx.x) * a.stride + a.first_columns[blockIdx.y]; }

extern "C" __global__ void sum_wide_squares(const __grid_constant__ WideArguments a) {
  let_next_kernel_start();
  await_inputs();
  float squares = 0.0f;
  for (u32 i = threadIdx.x * 8; i < a.widths[blockIdx.y]; i += blockDim.x * 8) {
    const auto x = Packed<8>::load(wide_row(a) + i);
#pragma unroll
    for (int j = 0; j < 8; ++j) squares += x[j] * x[j];
  }
  squares = block_reduce(squares, Sum(), 0.0f);
  if (threadIdx.x == 0) a.squares[blockIdx.x * 8 + blockIdx.y] = squares * a.shares[blockIdx.y];
}

extern "C" __global__ void normalise_wide(const __grid_constant__ WideArguments a) {
  let_next_kernel_start();
  await_inputs();
  const float scale = rsqrtf(a.squares[blockIdx.x * 8 + blockIdx.y] + a.epsilons[blockIdx.y]);
  for (u32 i = threadIdx.x * 8; i < a.widths[blockIdx.y]; i += blockDim.x * 8) {
    const auto weight = Packed<8>::load(a.weights[blockIdx.y] + i);
    Packed<8>::load(wide_row(a) + i).store_each(wide_row(a) + i, [&](float x, int j) { return x * scale * weight[j]; });
  }
}
