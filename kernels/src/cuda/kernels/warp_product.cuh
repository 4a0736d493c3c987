// What Ampere and later have: asynchronous copies to shared memory, and a warp's 16 x 16 products.
#pragma once
#include "common.cuh"

// Zeros where the data is not `present`.
DEVICE void copy_async(u32 to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// For data that is read once, and should not push anything else out of the cache.
DEVICE void stream_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(cache_policy(true)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void load_fragments(u32 (&f)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
}

DEVICE void load_transposed_fragments(u32 (&f)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
}

// The accumulators' layout: value i of a lane is in row lane / 4 + 8 * half_of(i) and column column_of(i).
DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Turns a 16 x 16 result into the left side of another product.
DEVICE void pack_block(u32 (&f)[4], const float* d) {
#pragma unroll
  for (int i = 0; i < 4; ++i) f[i] = pack(d[2 * i], d[2 * i + 1]);
}

// d[16, 16] += a[16, 16] b[16, 16]
DEVICE void multiply(float* d, const u32 (&a)[4], const u32 (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT_PTX "." ELEMENT_PTX ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[4 * i]), "+f"(d[4 * i + 1]), "+f"(d[4 * i + 2]), "+f"(d[4 * i + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
}
