// Element types, reductions and launch ordering. BFLOAT16 (0 or 1) picks the 16-bit format.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u16 element;

#define DEVICE __device__ __forceinline__
#define INFINITE __int_as_float(0x7f800000)
constexpr u32 WHOLE_WARP = 0xffffffffu;

#if BFLOAT16
#define ELEMENT_PTX "bf16"
constexpr float LARGEST_ELEMENT = 3.38e38f;
DEVICE float widen(element value) { return __uint_as_float(u32(value) << 16); }
#else
#define ELEMENT_PTX "f16"
constexpr float LARGEST_ELEMENT = 65504.0f;
DEVICE float widen(element value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}
#endif

DEVICE float2 unpack(u32 pair) { return make_float2(widen(element(pair)), widen(element(pair >> 16))); }

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT_PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE element narrow(float value) { return element(pack(value, 0.0f)); }

template <int N>
struct alignas(2 * N) Packed {
  u32 pairs[N / 2];

  DEVICE float operator[](int i) const { return widen(element(pairs[i / 2] >> (i % 2 * 16))); }

  static DEVICE Packed load(const element* from) { return *reinterpret_cast<const Packed*>(from); }

  static DEVICE void store(element* to, const float (&values)[N]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) packed.pairs[i] = pack(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Packed*>(to) = packed;
  }

  // Stores change(value, index) of each value.
  template <class Change>
  DEVICE void store_each(element* to, Change change) const {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = change((*this)[i], i);
    store(to, values);
  }
};

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float silu(float x) { return __fdividef(x, 1.0f + __expf(-x)); }

DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const { return max(a, b); }
};

// Over each aligned run of LANES lanes. The whole warp must call it.
template <int LANES = 32, class T, class Op>
DEVICE T warp_reduce(T value, Op op) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = op(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
}

template <class T, class Op>
DEVICE T block_reduce(T value, Op op, T identity) {
  __shared__ T of_warp[32];
  const u32 lane = threadIdx.x % 32;
  value = warp_reduce(value, op);
  __syncthreads();
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / 32 ? of_warp[lane] : identity, op);
}

DEVICE void sync_threads(u32 name, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// On Hopper a kernel starts while earlier ones still run. Until `await_inputs` it may read only weights, the
// batch's metadata and KV of earlier steps, and write nothing. At least one of its blocks must call it.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// When a product lets the next kernel start.
enum Handover : u32 { ON_START, ON_INPUT, ON_LAST_COPY, ON_SUMS };
