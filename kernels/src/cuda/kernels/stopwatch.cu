// One thread on each side of a collective, which adds the time between them to a total in host memory.
#include "common.cuh"

struct Arguments {
  u64* started;
  u64* total;  // null before the collective
  u64* reported_total;
  u64 weight;
};

extern "C" __global__ void stamp(const Arguments a) {
  await_inputs();
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  if (a.total) *a.reported_total = *a.total += (nanoseconds - *a.started) * a.weight;
  else *a.started = nanoseconds;
}
