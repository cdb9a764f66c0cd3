// Enough of CUDA to run the Hopper kernels' source on a CPU, with each thread as a fiber.
// It stands in for ptx.cuh and async.cuh, after NVIDIA's PTX manual. It checks indexing, layouts
// and barrier counts. Copies and MMAs finish at once, so it shows no race and no rounding of
// theirs.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

using std::fmaf;
struct uint2 {
  unsigned x, y;
};
struct int2 {
  int x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
#define make_uint2(...) (uint2{__VA_ARGS__})
#define make_int2(x, y) (int2{(int)(x), (int)(y)})
#define make_uint4(...) (uint4{__VA_ARGS__})
#define make_float4(...) (float4{__VA_ARGS__})
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __shared__ static

template <class T>
T min(T a, T b) {
  return std::min(a, b);
}
template <class T>
T max(T a, T b) {
  return std::max(a, b);
}
template <class To, class From>
To bit_cast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
inline float __uint_as_float(unsigned x) { return bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned atomicAdd(unsigned* p, unsigned x) { return (*p += x) - x; }
inline float __fmul_rn(float a, float b) { return a * b; }

// ---- Threads

struct Meeting {
  int arrived, round;
};
struct Warp {
  Meeting meeting;
  unsigned mail[2][32][6];
};
struct Block {
  unsigned x;
  std::vector<unsigned char> shared;
  Warp warps[32];
  Meeting all, named[16];
  int any;
};
struct Thread {
  unsigned x;
  Block* block;
  int cluster_round;
  bool started, done;
  ucontext_t entry;
  jmp_buf resume;
};

static struct {
  std::vector<Block> blocks;  // one cluster
  Meeting cluster;
  int live;
  long progress;
  const char* fault;
  jmp_buf scheduler;
  Thread* thread;
} cpu;
static uint4 threadIdx, blockIdx, blockDim, gridDim;

inline void yield() {
  if (!_setjmp(cpu.thread->resume)) _longjmp(cpu.scheduler, 1);
}
inline void require(bool holds, const char* fault) {
  if (!holds) cpu.fault = fault, yield();
}

// `count` is read afresh, since threads that exit leave a cluster's barrier.
inline bool is_over(Meeting& meeting, int round, const int& count) {
  if (meeting.round == round && meeting.arrived == count)
    meeting.arrived = 0, meeting.round++, cpu.progress++;
  return meeting.round != round;
}
inline int arrive(Meeting& meeting, const int& count) {
  const int round = meeting.round;
  cpu.progress++, meeting.arrived++;
  is_over(meeting, round, count);
  return round;
}
inline void leave(Meeting& meeting, int round, const int& count) {
  while (!is_over(meeting, round, count))
    yield();
}
inline void meet(Meeting& meeting, const int& count) {
  leave(meeting, arrive(meeting, count), count);
}

// Every lane's words.
inline auto exchange(std::initializer_list<unsigned> words) {
  Warp& warp = cpu.thread->block->warps[threadIdx.x / 32];
  auto* mail = warp.mail[warp.meeting.round % 2];
  std::copy(words.begin(), words.end(), mail[threadIdx.x % 32]);
  meet(warp.meeting, 32);
  return mail;
}

template <class T>
T __shfl_sync(unsigned, T x, int lane, int width = 32) {
  return bit_cast<T>(exchange({bit_cast<unsigned>(x)})[(threadIdx.x % 32 & -width) + lane][0]);
}
template <class T>
T __shfl_xor_sync(unsigned all, T x, int mask) {
  return __shfl_sync(all, x, threadIdx.x % 32 ^ mask);
}
inline unsigned __reduce_max_sync(unsigned, unsigned x) {
  auto* mail = exchange({x});
  for (int lane = 0; lane < 32; lane++)
    x = max(x, mail[lane][0]);
  return x;
}
inline unsigned __reduce_or_sync(unsigned, unsigned x) {
  auto* mail = exchange({x});
  for (int lane = 0; lane < 32; lane++)
    x |= mail[lane][0];
  return x;
}
inline bool __any_sync(unsigned all, bool x) { return __reduce_max_sync(all, x); }
inline void __syncwarp() { exchange({}); }
inline void __syncthreads() { meet(cpu.thread->block->all, blockDim.x); }
inline int __syncthreads_or(int x) {
  return cpu.thread->block->any |= x, __syncthreads(), cpu.thread->block->any;
}
inline unsigned char* dynamic_shared() { return cpu.thread->block->shared.data(); }

#include "base.cuh"

inline void named_sync(int name, int threads) { meet(cpu.thread->block->named[name], threads); }
inline void named_arrive(int name, int threads) { arrive(cpu.thread->block->named[name], threads); }
inline void cluster_arrive() { cpu.thread->cluster_round = arrive(cpu.cluster, cpu.live); }
inline void cluster_wait() { leave(cpu.cluster, cpu.thread->cluster_round, cpu.live); }
inline void release_successor() {}
inline void await_predecessor() {}

// ---- Arithmetic

inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const signed char byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
    result |= (u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

inline u32 blend(u32 a, u32 b, u32 mask) { return a & mask | b & ~mask; }
inline u32 both_halves(u32 pair, int half) { return half_of(pair, half) * 0x10001; }
inline u32 upper_half(u32 x) { return x >> 16; }

inline float clamp_above(float x, float limit) { return x > limit ? limit : x; }
inline float clamp_magnitude(float x, float limit) {
  return copysignf(clamp_above(fabsf(x), limit), x);
}
inline float fast_exp2(float x) { return exp2f(x); }

inline float bf16_of(u32 pair, int i) { return __uint_as_float(half_of(pair, i) << 16); }
inline u32 to_bf16(float x) {
  const u32 b = __float_as_uint(x);
  return x != x ? 0x7FFF : b + 0x7FFF + (b >> 16 & 1) >> 16;
}
inline u32 to_bf16_pair(float first, float second) {
  return to_bf16(first) | to_bf16(second) << 16;
}
inline u32 to_fp16_pair(float first, float second) {
  return bit_cast<u16>((_Float16)first) | bit_cast<u16>((_Float16)second) << 16;
}
inline float from_fp16(u16 bits) { return bit_cast<_Float16>(bits); }

#define PAIR_OPERATION(name, expression)                                      \
  inline u32 name(u32 x, u32 y, u32 z = 0) {                                  \
    auto one = [](float a, float b, float c) { return (float)(expression); }; \
    return to_bf16_pair(one(bf16_of(x, 0), bf16_of(y, 0), bf16_of(z, 0)),     \
                        one(bf16_of(x, 1), bf16_of(y, 1), bf16_of(z, 1)));    \
  }
PAIR_OPERATION(pair_mul, a* b)
PAIR_OPERATION(pair_fma, (double)a* b + c)
PAIR_OPERATION(pair_max, fmaxf(a, b))
PAIR_OPERATION(pair_max_magnitude,
               a != a || b != b ? NAN : copysignf(fmaxf(fabsf(a), fabsf(b)), a) * copysignf(1, b))
PAIR_OPERATION(pair_clamp, copysignf(fminf(fabsf(a), fabsf(b)), a))
inline u32 pair_max_u16(u32 a, u32 b) {
  return max(a & 0xFFFF, b & 0xFFFF) | max(a >> 16, b >> 16) << 16;
}

inline u32 pair_min_u16(u32 a, u32 b) { return ~pair_max_u16(~a, ~b); }
inline u32 pair_mul_fp16(u32 a, u32 b) {
  return to_fp16_pair(from_fp16(a) * from_fp16(b), from_fp16(a >> 16) * from_fp16(b >> 16));
}

// The tensor cores take 32 bytes of K, of which lane t brings words t and t + 4.
constexpr int values_in_word(int type) { return type == BF16 || type == FP16 ? 2 : 4; }
constexpr int weight_type(int token_type) { return token_type == E4M3 ? E5M2 : token_type; }

template <int TYPE>
float value_in(u32 word, int i) {
  static const auto values = [] {
    std::vector<float> all;
    for (u32 bits = 0; bits < (values_in_word(TYPE) == 2 ? 65536 : 256); bits++) {
      const float e4m3 =
          bits % 128 == 127 ? NAN : from_fp16(bits / 128 << 15 | bits % 128 << 7) * 256;
      all.push_back(TYPE == BF16   ? bf16_of(bits, 0)
                    : TYPE == E4M3 ? e4m3
                                   : from_fp16(TYPE == FP16 ? bits : bits << 8));
    }
    return all;
  }();
  return values[values_in_word(TYPE) == 2 ? half_of(word, i) : word >> 8 * i & 255];
}

// Adds to a lane's COUNT sums. `token_word(token, w)` gives a token's eight words.
template <int TYPE, int COUNT, class TokenWord>
void multiply_add(float* sums, unsigned (*mail)[6], TokenWord token_word) {
  constexpr int PER_WORD = values_in_word(TYPE);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float rows[2][8][PER_WORD];
  for (int i = 0; i < 16; i++)
    for (int j = 0; j < PER_WORD; j++)
      rows[i / 8][i % 8][j] =
          value_in<weight_type(TYPE)>(mail[4 * g + i % 4][i / 4 % 2 * 2 + i / 8], j);
  for (int i = 0; i < COUNT; i++) {
    double total = sums[i];
    for (int w = 0; w < 8; w++) {
      const u32 word = token_word(i / 4 * 8 + 2 * t + i % 2, w);
      for (int j = 0; j < PER_WORD; j++)
        total += (double)rows[i / 2 % 2][w][j] * value_in<TYPE>(word, j);
    }
    sums[i] = total;
  }
}

template <int TYPE>
void mma(float* sum, const u32* upper, const u32* lower, u32 token0, u32 token1) {
  auto* mail = exchange({upper[0], lower[0], upper[1], lower[1], token0, token1});
  multiply_add<TYPE, 4>(sum, mail,
                        [&](int token, int w) { return mail[4 * token + w % 4][4 + w / 4]; });
}
constexpr auto mma_bf16 = mma<BF16>, mma_fp16 = mma<FP16>, mma_e5m2 = mma<E5M2>,
               mma_e4m3 = mma<E4M3>;

// ---- Memory

static const u64* buffers;  // start and end of each, then 0

template <class T>
T& global(const u8* p) {
  require((u64)p % sizeof(T) == 0, "a misaligned access");
  const u64* buffer = buffers;
  while (buffer[0] && !(buffer[0] <= (u64)p && (u64)p + sizeof(T) <= buffer[1]))
    buffer += 2;
  require(buffer[0], "an access outside the buffers");
  return *(T*)p;
}

inline void prefetch(const u8* p) { global<u8>(p); }
inline void prefetch_near(const u8* p) { global<u8>(p); }
inline uint4 load16(const u8* p) { return global<uint4>(p); }
inline uint4 load16_once(const u8* p) { return global<uint4>(p); }
inline uint2 load8(const u8* p) { return global<uint2>(p); }
inline u32 load4(const u8* p) { return global<u32>(p); }
inline u32 load2(const u8* p) { return global<u16>(p); }
inline u32 load1(const u8* p) { return global<u8>(p); }
inline void store2_if(bool wanted, u8* p, u32 x) {
  if (wanted) global<u16>(p) = x;
}
inline void store4_if(bool wanted, u8* p, u32 x) {
  if (wanted) global<u32>(p) = x;
}
inline void store8_if(bool wanted, u8* p, u32 x, u32 y) {
  if (wanted) global<uint2>(p) = {x, y};
}
inline void store16_if(bool wanted, u8* p, u32 x, u32 y, u32 z, u32 w) {
  if (wanted) global<uint4>(p) = {x, y, z, w};
}

inline u32 take_ticket(u8* counter) { return global<u32>(counter)++; }
inline void count_releasing(u8* counter) { global<u32>(counter)++; }
inline u32 load_acquiring(const u8* counter) { return load4(counter); }
#define pause yield

inline u32 shared_address(const void* p) { return (const u8*)p - dynamic_shared(); }
template <class T>
T& shared_at(u32 address, Block* block = cpu.thread->block) {
  require(address + sizeof(T) <= block->shared.size(), "an access outside shared memory");
  return *(T*)(block->shared.data() + address);
}
inline uint2 load_shared8(u32 address) { return shared_at<uint2>(address); }
inline uint4 load_shared16(u32 address) { return shared_at<uint4>(address); }
inline void store_shared16(u32 address, const uint4& v) { shared_at<uint4>(address) = v; }
inline uint4 load_matrices(u32 address) {
  auto* mail = exchange({address});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto of = [&](int matrix) { return shared_at<u32>(mail[8 * matrix + g][0] + 4 * t); };
  return {of(0), of(1), of(2), of(3)};
}

// ---- async.cuh

struct Barrier {
  u32 expected : 15, pending : 15, parity : 1;
  int bytes;

  void count(int arrivals, int more_bytes) {
    cpu.progress++, pending -= arrivals, bytes += more_bytes;
    if (!pending && !bytes) pending = expected, parity ^= 1;
  }
};
inline void barrier_init(u32 at, int arrivals) {
  shared_at<Barrier>(at) = {(u32)arrivals, (u32)arrivals, 0, 0};
}
inline void arrive_after_copies(u32 at) { shared_at<Barrier>(at).count(1, 0); }
inline void expect_bytes(u32 at, u32 bytes) { shared_at<Barrier>(at).count(1, bytes); }
inline void send(int rank, u32 to, const float4& x, u32 barrier) {
  shared_at<float4>(to, &cpu.blocks.at(rank)) = x;
  shared_at<Barrier>(barrier, &cpu.blocks.at(rank)).count(0, -16);
}
inline void barrier_arrive(u32 at) { arrive_after_copies(at); }
inline void barrier_wait(u32 at, u32 parity) {
  while (shared_at<Barrier>(at).parity == parity)
    yield();
}
inline void barrier_wait_for_cluster(u32 at, u32 parity) { barrier_wait(at, parity); }
inline void copy16(u32 to, const u8* from, bool present, bool wanted = true) {
  if (wanted) shared_at<uint4>(to) = present ? load16(from) : uint4{};
}
constexpr auto stream16 = copy16;
inline u32 unfoldable_sum(u32 base, u32 offset) { return base + offset; }
inline bool elected() { return threadIdx.x % 32 == 0; }
inline void copy_bulk(u32 to, const u8* from, u32 bytes, u32 barrier) {
  for (u32 i = 0; i < bytes; i += 16)
    copy16(to + i, from + i, true);
  shared_at<Barrier>(barrier).count(0, -(int)bytes);
}
inline void publish_barriers() {}
inline void finish_copies() {}
template <int>
void give_up_registers() {}
template <int>
void claim_registers() {}
inline u64 swizzled_operand(u32 address) { return address >> 4; }
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int = 0>
void wgmma_wait() {}
inline void publish_to_wgmma() {}
inline void publish_to_bulk_copies() {}
template <class T>
void pin(T&) {}

#ifdef TOKEN_TYPE
template <int WIDTH>
void wgmma_add(float* sums, const u32 (&weights)[4], u64 tokens) {
  auto* mail = exchange({weights[0], weights[1], weights[2], weights[3]});
  const u8* shared = dynamic_shared();
  multiply_add<TOKEN_TYPE, WIDTH / 2>(sums, mail, [&](int token, int w) {
    const u32 at = tokens * 16 + token * 128 + 4 * w;
    return *(const u32*)(shared + (at ^ (at >> 7 & 7) << 4));
  });
}
template <int WIDTH>
void wgmma_set(float* sums, const u32 (&weights)[4], u64 tokens) {
  std::fill(sums, sums + WIDTH / 2, 0.f);
  wgmma_add<WIDTH>(sums, weights, tokens);
}
#endif

// ---- Launching

static void (*body)();

inline void run_thread() {
  body();
  cpu.thread->done = true, cpu.live--, cpu.progress++;
  yield();
}

// Runs a thread until it waits. setjmp switches without the system call that swapcontext makes.
__attribute__((noinline)) inline void resume(Thread& thread) {
  cpu.thread = &thread, threadIdx.x = thread.x, blockIdx.x = thread.block->x;
  if (_setjmp(cpu.scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  setcontext(&thread.entry);
}

// Returns what went wrong, or null.
inline const char* run_grid(uint4 grid, unsigned threads, unsigned shared_bytes, unsigned cluster) {
  constexpr size_t STACK = 32768;
  static std::vector<char> stacks;
  stacks.resize(max(stacks.size(), threads * cluster * STACK));
  gridDim = grid, blockDim.x = threads, cpu.fault = nullptr;
  ucontext_t blank;
  getcontext(&blank);
  for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
    for (unsigned first = 0; first < grid.x; first += cluster) {
      cpu.blocks.assign(cluster, {});
      for (unsigned i = 0; i < cluster; i++)
        cpu.blocks[i].x = first + i, cpu.blocks[i].shared.assign(shared_bytes, 0xFF);
      std::vector<Thread> all(cpu.live = threads * cluster);
      cpu.cluster = {};
      for (unsigned i = 0; i < all.size(); i++) {
        all[i].x = i % threads, all[i].block = &cpu.blocks[i / threads], all[i].entry = blank;
        all[i].entry.uc_stack = {&stacks[i * STACK], 0, STACK};
        makecontext(&all[i].entry, run_thread, 0);
      }
      while (cpu.live) {
        const long before = cpu.progress;
        for (Thread& thread : all)
          if (!thread.done && (resume(thread), cpu.fault)) return cpu.fault;
        if (cpu.progress == before) return "a deadlock";
      }
    }
  return nullptr;
}
