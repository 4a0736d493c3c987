// Hopper's asynchronous machinery: transaction barriers, bulk copies, clusters and warpgroup products.
#pragma once
#include "common.cuh"

struct Barrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  // On the same barrier in another block of the cluster.
  DEVICE void arrive_in_block(u32 block) {
    asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 ::"r"(shared_address(this)), "r"(block) : "memory");
  }

  // Once this thread's `copy_async` calls so far are complete.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Makes ordinary writes to shared memory visible to bulk copies and warpgroup products.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void signal_threads(u32 name, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// Swizzled tiles must start on a multiple of 1,024 bytes; launches add that much slack.
DEVICE char* aligned_shared() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared + (-shared_address(dynamic_shared) & 1023);
}

DEVICE void copy_bulk(u32 to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  DEVICE void copy_box(u32 to, u32 column, u32 row, Barrier& done, u64 cache_policy) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(this), "r"(column), "r"(row), "r"(shared_address(&done)), "l"(cache_policy) : "memory");
  }

  // To the same place, and the same barrier, in both blocks of a cluster of two.
  DEVICE void copy_box_to_pair(u32 to, u32 column, u32 row, Barrier& done, u64 cache_policy) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5, %6;"
                 ::"r"(to), "l"(this), "r"(column), "r"(row), "r"(shared_address(&done)), "h"(u16(3)), "l"(cache_policy)
                 : "memory");
  }
};

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Only keeps blocks, and so their shared memory, alive; it orders no writes.
DEVICE void outlive_cluster_reads() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE float4 load_from_block(u32 block, const float* own) {
  float4 value;
  asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
               " ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w) : "r"(shared_address(own)), "r"(block));
  return value;
}

// A tile made of 1,024-byte atoms: 8 rows of 64 elements, swizzled by 128 bytes. The next 8 rows lie
// `group_stride` bytes on, and the next 64 columns in the next atom.
DEVICE u64 tile_descriptor(u32 address, u32 group_stride) {
  return u64((address & 0x3ffff) >> 4) | u64(1024 >> 4) << 16 | u64(group_stride >> 4) << 32 | 1ull << 62;
}

DEVICE u64 advance(u64 descriptor, u32 bytes) { return descriptor + (bytes >> 4); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of an accumulator across this point.
template <int N>
DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// Operands must be complete before the fence that precedes their products.
template <int N>
DEVICE void pin_operands(u32 (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

DEVICE void store_transposed(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3]) : "memory");
}

#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_112 NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_128 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define VALUES_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define VALUES_8(i) VALUES_4(i), VALUES_4(i + 4)
#define VALUES_16(i) VALUES_8(i), VALUES_8(i + 8)
#define VALUES_32(i) VALUES_16(i), VALUES_16(i + 16)
#define VALUES_40(i) VALUES_32(i), VALUES_8(i + 32)
#define VALUES_64(i) VALUES_32(i), VALUES_32(i + 32)
#define VALUES_128(i) VALUES_64(i), VALUES_64(i + 64)
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT_PTX "." ELEMENT_PTX

// d[64, N] (+)= a[64, 16] b[N, 16]^T, both in shared memory.
#define SHARED_PRODUCT(N, COUNT, OPERANDS, ACCUMULATE)                                   \
  DEVICE void product(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {                \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ACCUMULATE ", 0; " WGMMA(N)       \
                 " {" NAMES_##COUNT "}, " OPERANDS ", add, 1, 1, 0, 0; }"                \
                 : VALUES_##COUNT(0) : "l"(a), "l"(b), "r"(u32(accumulate)));            \
  }

// The same into the first N columns of d[64, 256], so that one set of registers serves every N.
template <int N>
DEVICE void partial_product(float (&d)[128], u64 a, u64 b, bool accumulate);

#define PARTIAL_PRODUCT(N, COUNT)                                                        \
  template <>                                                                            \
  DEVICE void partial_product<N>(float (&d)[128], u64 a, u64 b, bool accumulate) {       \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0; " WGMMA(N)                 \
                 " {" NAMES_##COUNT "}, %128, %129, add, 1, 1, 0, 0; }"                  \
                 : VALUES_128(0) : "l"(a), "l"(b), "r"(u32(accumulate)));                \
  }

// d[64, N] += a[64, 16] b[16, N], with a in registers.
#define REGISTER_PRODUCT(N, COUNT, OPERANDS)                                             \
  DEVICE void product(float (&d)[COUNT], const u32* a, u64 b) {                          \
    asm volatile(WGMMA(N) " {" NAMES_##COUNT "}, " OPERANDS ", 1, 1, 1, 1;"              \
                 : VALUES_##COUNT(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }

// d[64, 64] (+)= a[64, 16] b[64, 16]^T, with a in registers.
DEVICE void product_by_rows(float (&d)[32], const u32* a, u64 b, bool accumulate) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0; " WGMMA(64) " {" NAMES_32 "}, {%32, %33, %34, %35}, %36, add, 1, 1, 0; }"
               : VALUES_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(accumulate)));
}

SHARED_PRODUCT(8, 4, "%4, %5", "%6")
SHARED_PRODUCT(16, 8, "%8, %9", "%10")
SHARED_PRODUCT(32, 16, "%16, %17", "%18")
SHARED_PRODUCT(64, 32, "%32, %33", "%34")
SHARED_PRODUCT(80, 40, "%40, %41", "%42")
SHARED_PRODUCT(128, 64, "%64, %65", "%66")
SHARED_PRODUCT(256, 128, "%128, %129", "%130")
PARTIAL_PRODUCT(32, 16)
PARTIAL_PRODUCT(64, 32)
PARTIAL_PRODUCT(96, 48)
PARTIAL_PRODUCT(128, 64)
PARTIAL_PRODUCT(160, 80)
PARTIAL_PRODUCT(192, 96)
PARTIAL_PRODUCT(224, 112)
PARTIAL_PRODUCT(256, 128)
REGISTER_PRODUCT(64, 32, "{%32, %33, %34, %35}, %36")
REGISTER_PRODUCT(128, 64, "{%64, %65, %66, %67}, %68")
REGISTER_PRODUCT(256, 128, "{%128, %129, %130, %131}, %132")
