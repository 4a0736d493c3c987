// Moves and combines the rows of [rows, width] buffers whose row stride is a multiple of 8, with zeros in the padding.
// One block a row of the result; all are bound by memory bandwidth.
#include "common.cuh"

struct PixelArguments {
  const unsigned char* pixels;
  const float* levels;  // [3, 256]
  element* out;
  u32 width, stride;
};

extern "C" __global__ void look_up_pixels(const PixelArguments a) {
  let_next_kernel_start();
  await_inputs();
  for (u32 i = threadIdx.x; i < a.width; i += blockDim.x)
    a.out[u64(blockIdx.x) * a.stride + i] = narrow(a.levels[i / (a.width / 3) * 256 + a.pixels[u64(blockIdx.x) * a.width + i]]);
}

struct Tap {
  u32 row;
  float weight;
};

struct MixArguments {
  const element* from;
  const Tap* taps;  // null: each row is the same row of `from`
  element* out;
  u32 stride, taps_a_row, adds;
};

extern "C" __global__ void mix_rows(const MixArguments a) {
  let_next_kernel_start();
  await_inputs();
  element* to = a.out + u64(blockIdx.x) * a.stride;
  for (u32 i = threadIdx.x * 8; i < a.stride; i += blockDim.x * 8) {
    float sums[8] = {};
    for (u32 t = 0; t < a.taps_a_row; ++t) {
      const Tap tap = a.taps ? a.taps[blockIdx.x * a.taps_a_row + t] : Tap{blockIdx.x, 1.0f};
      if (tap.weight == 0.0f) continue;
      const auto x = Packed<8>::load(a.from + u64(tap.row) * a.stride + i);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += tap.weight * x[j];
    }
    (a.adds ? Packed<8>::load(to + i) : Packed<8>{}).store_each(to + i, [&](float old, int j) { return old + sums[j]; });
  }
}

struct PlaceArguments {
  const element* from;
  element* out;
  u32 width, in_stride, out_stride, first, step;
};

extern "C" __global__ void place_columns(const PlaceArguments a) {
  let_next_kernel_start();
  await_inputs();
  for (u32 i = threadIdx.x; i < a.width; i += blockDim.x)
    a.out[u64(blockIdx.x) * a.out_stride + a.first + i * a.step] = a.from[u64(blockIdx.x) * a.in_stride + i];
}

enum Activation : u32 { GELU, GELU_TANH, QUICK_GELU, SILU };

struct ActivateArguments {
  const element* from;
  element* out;
  u32 width, in_stride, out_stride;
  Activation activation;
  u32 gated;  // each result is multiplied by the value `width` columns on
};

DEVICE float activated(Activation activation, float x) {
  if (activation == GELU) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
  if (activation == GELU_TANH) return x * sigmoid(1.5957691f * x * (1.0f + 0.044715f * x * x));
  return x * sigmoid(activation == QUICK_GELU ? 1.702f * x : x);
}

extern "C" __global__ void activate(const ActivateArguments a) {
  let_next_kernel_start();
  await_inputs();
  const element* from = a.from + u64(blockIdx.x) * a.in_stride;
  for (u32 i = threadIdx.x * 8; i < a.width; i += blockDim.x * 8) {
    const bool aligned = a.gated && a.width % 8 == 0;
    const auto up = aligned ? Packed<8>::load(from + a.width + i) : Packed<8>{};
    Packed<8>::load(from + i).store_each(a.out + u64(blockIdx.x) * a.out_stride + i, [&](float x, int j) {
      if (i + j >= a.width) return 0.0f;
      return activated(a.activation, x) * (aligned ? up[j] : a.gated ? widen(from[a.width + i + j]) : 1.0f);
    });
  }
}

struct MaskArguments {
  element* values;
  const u32* kept;  // 0 for a row that is cleared
  u32 stride;
};

extern "C" __global__ void mask_rows(const MaskArguments a) {
  let_next_kernel_start();
  await_inputs();
  if (a.kept[blockIdx.x]) return;
  for (u32 i = threadIdx.x * 8; i < a.stride; i += blockDim.x * 8) Packed<8>::store(a.values + u64(blockIdx.x) * a.stride + i, {});
}
