// The device's copy of `noise.rs`.
#pragma once
#include "common.cuh"

DEVICE u64 split_mix(u64 state) {
  u64 z = state + 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

DEVICE u32 scramble(u32 x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

DEVICE float gumbel(u64 key, u32 token) {
  const u32 bits = scramble(scramble(token ^ u32(key)) + u32(key >> 32));
  const float u = fminf((float(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-23f);
  // The fast logarithm is too coarse near 1, where the winners come from; the series is exact there.
  const float series = u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * 0.25f)));
  return -__logf(u < 0.03f ? series : -__logf(1.0f - u));
}

DEVICE float normal(u64 seed, u64 index) {
  const u64 bits = split_mix(split_mix(seed) ^ index);
  const float radius = (float(u32(bits >> 40)) + 1.0f) * 0x1p-24f;
  const float angle = float(u32(bits) & 0xFFFFFFu) * 0x1p-24f;
  return sqrtf(-2.0f * logf(radius)) * cospif(2.0f * angle);
}
