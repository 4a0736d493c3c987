// `Gate` in backend.rs.
#pragma once
#include "common.cuh"

struct Gate {
  u32 clamped_gelu;
  float limit;

  DEVICE float join(float gate, float up) const {
    if (!clamped_gelu) return silu(gate) * up;
    gate = fminf(gate, limit);
    return gate * sigmoid(1.702f * gate) * (fminf(fmaxf(up, -limit), limit) + 1.0f);
  }
};
