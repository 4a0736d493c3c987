// The ring of stages through which Hopper's products stream weights, and the two threads that fill it.
#pragma once
#include "hopper.cuh"

constexpr u32 MAX_STAGES = 24;

struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE void step(u32 stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// In both loops, `copy(block, stage, barrier)` asks for one block of columns, which is `bytes` long.
struct Stages {
  Barrier weights_in[MAX_STAGES], input_in[MAX_STAGES], vacated[MAX_STAGES];

  // By the whole block.
  DEVICE void init(u32 stages, u32 consumers) {
    if (threadIdx.x < stages) {
      weights_in[threadIdx.x].init(1), input_in[threadIdx.x].init(1), vacated[threadIdx.x].init(consumers / 32);
      publish_shared();
    }
    __syncthreads();
  }

  // Needs nothing from earlier kernels. Requests beyond what keeps memory busy would only lengthen its queues, and
  // with them every other wait on the card, so at most `window` stages are on their way.
  template <class Copy>
  DEVICE void stream_weights(u32 stages, u32 window, u32 blocks, u32 bytes, Copy copy) {
    Ring ring, oldest;
    for (u32 block = 0; block < blocks; ++block, ring.step(stages)) {
      if (block >= window) {
        weights_in[oldest.stage].wait(oldest.parity);
        oldest.step(stages);
      }
      if (block >= stages) vacated[ring.stage].wait(ring.parity ^ 1);
      weights_in[ring.stage].arrive_expecting(bytes);
      copy(block, ring.stage, weights_in[ring.stage]);
    }
  }

  template <class Copy>
  DEVICE void stream_input(u32 stages, Handover handover, u32 blocks, u32 bytes, Copy copy) {
    await_inputs();
    if (handover == ON_INPUT) let_next_kernel_start();
    Ring ring;
    for (u32 block = 0; block < blocks; ++block, ring.step(stages)) {
      if (block >= stages) vacated[ring.stage].wait(ring.parity ^ 1);
      input_in[ring.stage].arrive_expecting(bytes);
      copy(block, ring.stage, input_in[ring.stage]);
    }
    if (handover == ON_LAST_COPY) let_next_kernel_start();
  }
};
