// The PTX that the kernels use, by name. The asynchronous part is in async.cuh.
#pragma once
#include "base.cuh"

// Nibble i of `selector` picks byte i from the eight of {high, low}. If the nibble's top bit is
// set, the byte is filled with the picked byte's own top bit instead.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}

// The bits of `a` where `mask` has a 1, and those of `b` elsewhere.
DEVICE u32 blend(u32 a, u32 b, u32 mask) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
  return d;
}

// One half of a pair in both halves. Arithmetic on pairs does this to an operand for free.
DEVICE u32 both_halves(u32 pair, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// x >> 16 as a dot product, which leaves the shifter's pipe to `permute`.
DEVICE u32 upper_half(u32 x) {
  u32 d;
  asm("dp2a.lo.u32.u32 %0, %1, 0x0100, 0;" : "=r"(d) : "r"(x));
  return d;
}

// Arithmetic on pairs, of bf16 unless the name says otherwise. Subnormals are kept.
#define PAIR_OPERATION(name, instruction)                       \
  DEVICE u32 name(u32 a, u32 b) {                               \
    u32 d;                                                      \
    asm(instruction " %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b)); \
    return d;                                                   \
  }
PAIR_OPERATION(pair_mul, "mul.rn.bf16x2")
PAIR_OPERATION(pair_max, "max.bf16x2")
PAIR_OPERATION(pair_max_magnitude, "max.NaN.xorsign.abs.bf16x2")  // the sign is arbitrary
PAIR_OPERATION(pair_clamp, "min.xorsign.abs.bf16x2")              // a to [-b, b]
PAIR_OPERATION(pair_mul_fp16, "mul.rn.f16x2")
PAIR_OPERATION(pair_max_u16, "max.u16x2")
PAIR_OPERATION(pair_min_u16, "min.u16x2")

DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// These keep a NaN, where fminf would drop it. The limit must be positive.
#define CLAMP(name, instruction)                                    \
  DEVICE float name(float x, float limit) {                         \
    asm(instruction " %0, %1, %2;" : "=f"(x) : "f"(x), "f"(limit)); \
    return x;                                                       \
  }
CLAMP(clamp_above, "min.NaN.f32")
CLAMP(clamp_magnitude, "min.NaN.xorsign.abs.f32")

// One instruction, since a subnormal result becomes 0.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

#define ROUND_TO_PAIR(name, type)                                               \
  DEVICE u32 name(float first, float second) {                                  \
    u32 d;                                                                      \
    asm("cvt.rn." type ".f32 %0, %1, %2;" : "=r"(d) : "f"(second), "f"(first)); \
    return d;                                                                   \
  }
ROUND_TO_PAIR(to_bf16_pair, "bf16x2")
ROUND_TO_PAIR(to_fp16_pair, "f16x2")

DEVICE float from_fp16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Every kernel may be started while its predecessor in the stream still runs. Until
// `await_predecessor` it may prefetch into L2, which is coherent, but must not load or store.
// The loads below are volatile so that the compiler cannot lift them over that wait.
DEVICE void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void prefetch(const u8* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Into L1, which is not coherent: only after the wait.
DEVICE void prefetch_near(const u8* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }

DEVICE uint4 load16(const u8* p) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p));
  return v;
}

DEVICE uint2 load8(const u8* p) {
  uint2 v;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(p));
  return v;
}

// For bytes that nobody reads again.
DEVICE uint4 load16_once(const u8* p) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p));
  return v;
}

#define SMALL_LOAD(name, type)                                       \
  DEVICE u32 name(const u8* p) {                                     \
    u32 v;                                                           \
    asm volatile("ld.global." type " %0, [%1];" : "=r"(v) : "l"(p)); \
    return v;                                                        \
  }
SMALL_LOAD(load4, "u32")
SMALL_LOAD(load2, "u16")
SMALL_LOAD(load1, "u8")

#define STORE_IF(instruction, ...)                                                    \
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted " instruction \
               "; }" ::"r"((u32)wanted),                                              \
               "l"(p), __VA_ARGS__)
DEVICE void store2_if(bool wanted, u8* p, u32 x) { STORE_IF("st.global.u16 [%1], %2", "r"(x)); }
DEVICE void store4_if(bool wanted, u8* p, u32 x) { STORE_IF("st.global.u32 [%1], %2", "r"(x)); }
DEVICE void store8_if(bool wanted, u8* p, u32 x, u32 y) {
  STORE_IF("st.global.v2.u32 [%1], {%2, %3}", "r"(x), "r"(y));
}
DEVICE void store16_if(bool wanted, u8* p, u32 x, u32 y, u32 z, u32 w) {
  STORE_IF("st.global.v4.u32 [%1], {%2, %3, %4, %5}", "r"(x), "r"(y), "r"(z), "r"(w));
}

// Counters between blocks. What a thread wrote before it counts is seen by one that reads the
// count.
DEVICE u32 take_ticket(u8* counter) { return atomicAdd((u32*)counter, 1); }
DEVICE void count_releasing(u8* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE u32 load_acquiring(const u8* counter) {
  u32 v;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(counter) : "memory");
  return v;
}
DEVICE void pause() { __nanosleep(100); }

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

DEVICE uint2 load_shared8(u32 address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address));
  return v;
}

DEVICE uint4 load_shared16(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

DEVICE void store_shared16(u32 address, const uint4& v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// Lanes 8i to 8i + 7 point at the eight 16-byte rows of matrix i. Lane (g, t) = (lane / 4, lane %
// 4) gets word t of row g of each matrix.
DEVICE uint4 load_matrices(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

// Named barriers open once `threads` have come, whether those wait or not. 0 is `__syncthreads`.
DEVICE void named_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
DEVICE void named_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// The two halves of the cluster's barrier. It orders no memory, so it waits for no store.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// sum[16 weight rows, 8 tokens] += 32 bytes of K. Lane (g, t) brings two words each of rows g
// (`upper`) and g + 8 (`lower`) and of token g. It holds the sums of row g with tokens 2t and
// 2t + 1, then those of row g + 8.
#define MMA(name, shape, types)                                                                  \
  DEVICE void name(float* sum, const u32* upper, const u32* lower, u32 token0, u32 token1) {     \
    asm("mma.sync.aligned." shape ".row.col.f32." types                                          \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                 \
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(token0), "r"(token1)); \
  }
MMA(mma_bf16, "m16n8k16", "bf16.bf16")
MMA(mma_fp16, "m16n8k16", "f16.f16")
MMA(mma_e5m2, "m16n8k32", "e5m2.e5m2")
MMA(mma_e4m3, "m16n8k32", "e5m2.e4m3")  // the weights are e5m2 still
