// Hopper's asynchronous machinery: copies, the barriers they signal, and warpgroup MMA.
// Barriers and destinations are shared-memory addresses.
#pragma once
#include "ptx.cuh"

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Releases only this thread's own accesses.
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// These return once the barrier's phase of this parity is over. The second sees what other blocks
// have sent.
#define BARRIER_WAIT(name, scope)                          \
  DEVICE void name(u32 barrier, u32 parity) {              \
    asm volatile(                                          \
        "{ .reg .pred over;"                               \
        "  RETRY: mbarrier.try_wait.parity.acquire." scope \
        ".shared::cta.b64 over, [%0], %1;"                 \
        "  @!over bra RETRY; }" ::"r"(barrier),            \
        "r"(parity)                                        \
        : "memory");                                       \
  }
BARRIER_WAIT(barrier_wait, "cta")
BARRIER_WAIT(barrier_wait_for_cluster, "cluster")

// 16 bytes, or zeros if not `present`. A branch on `wanted` would cost more than the copy.
DEVICE void copy16(u32 destination, const u8* source, bool present, bool wanted = true) {
  asm volatile(
      "{ .reg .pred absent, wanted; setp.eq.u32 absent, %2, 0; setp.ne.u32 wanted, %3, 0;"
      "  @wanted cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(destination),
      "l"(source), "r"((u32)present), "r"((u32)wanted)
      : "memory");
}

// The same, for bytes that should leave L2 before any others. The policy is what `createpolicy`
// gives for evict_first; ptxas would work that out again in every step.
DEVICE void stream16(u32 destination, const u8* source, bool present, bool wanted = true) {
  constexpr u64 EVICT_FIRST = 0x12F0000000000000;
  asm volatile(
      "{ .reg .pred absent, wanted; setp.eq.u32 absent, %2, 0; setp.ne.u32 wanted, %3, 0;"
      "  @wanted cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %4; }" ::"r"(
          destination),
      "l"(source), "r"((u32)present), "r"((u32)wanted), "l"(EVICT_FIRST)
      : "memory");
}

// `base + offset` for `stream16`, with a base that is a multiple of 32. ptxas 13.0 would fold a
// plain sum with a warp-uniform base into the copy, and then emit an illegal instruction.
DEVICE u32 unfoldable_sum(u32 base, u32 offset) { return base + (offset ^ 16) ^ 16; }

// Arrives when this thread's `copy16`s so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One arrival, after which the barrier also waits for this many bytes.
DEVICE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// True in one lane of a whole warp. The compiler knows that, and needs no loop over the lanes.
DEVICE bool elected() {
  u32 one;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(one));
  return one;
}

// One thread has the copy engine move a contiguous run.
DEVICE void copy_bulk(u32 destination, const u8* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// 16 bytes to block `rank` of the cluster, and to its barrier's count. The sender may exit at once.
DEVICE void send(int rank, u32 destination, const float4& x, u32 barrier) {
  asm volatile(
      "{ .reg .u32 there, counter;"
      "  mapa.shared::cluster.u32 there, %1, %0; mapa.shared::cluster.u32 counter, %2, %0;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      "    [there], {%3, %4, %5, %6}, [counter]; }" ::"r"(rank),
      "r"(destination), "r"(barrier), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
      : "memory");
}

template <int REGISTERS>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// wgmma's view of rows of 128 bytes whose 16-byte chunks are XORed with row % 8.
DEVICE u64 swizzled_operand(u32 address) {
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the latest PENDING commits have ended.
template <int PENDING = 0>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Lets wgmma read what ordinary stores and `copy16` have put into shared memory.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Lets `copy_bulk` read what ordinary stores of a running kernel have put into global memory.
DEVICE void publish_to_bulk_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Keeps the compiler from moving the work on a register across a wgmma fence or wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
