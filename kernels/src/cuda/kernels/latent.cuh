// Attention straight on cached latents. The queries come already multiplied by the keys' half of the expansion, and
// the results leave as sums of latents, in the same buffer. Compiled for one HEADS, LATENT, ROPE, KEY and FP8_CACHE.
//
// A pool is [page, 16 tokens, PADDED]: the latent, then the rope key. In FP8 an element lies at half its offset, except
// that the middle two of every four change places, which is how `from_fp8` pairs them.
#pragma once
constexpr int LATENT_PADDED = (LATENT + 63) / 64 * 64, PADDED = LATENT_PADDED + (ROPE + 63) / 64 * 64;
#include "paged.cuh"

constexpr int QUERY_SIZE = KEY + ROPE;
// A partial result: the unnormalised sum, then its peak and its total.
constexpr int PARTIAL = LATENT + 4;

struct Arguments {
  element* queries;           // [row, head, KEY then ROPE]
  const element* compressed;  // [row, LATENT then ROPE]
  element* absorbed;          // [row, head, LATENT]
  char* pool;
  const float2* rope;
  const element* norm;
  const u32* pages;
  const DecodeItem* items;
  const PromptTile* tiles;
  float* partials;
  float scale_log2, epsilon;
  float cache_scale;  // what an FP8 level stands for, which `scale_log2` includes
};
