// Runs a kernel's blocks in turn. Each thread is a coroutine that runs until it has to wait for others, so a missing
// barrier gives a wrong result rather than a rare one. Instructions follow their definitions in the PTX manual.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include "emulator.h"

uint2 threadIdx, blockIdx;

namespace {
const int MAX_THREADS = 1024, STACK_BYTES = 1 << 20, MAX_COPIES = 256;

struct Barrier { int waiting, passes; };
struct Copy { void* to; const void* from; int group; };
struct Thread {
  jmp_buf resume;
  bool created, running, awaited;
  int exchanges, groups, copies;
  Copy pending[MAX_COPIES];
};
struct Offer { uint words[6]; };

Thread threads[MAX_THREADS];
char stacks[MAX_THREADS][STACK_BYTES];
Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
Offer offers[2][MAX_THREADS];
jmp_buf scheduler;
void (*kernel)(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*);
void** arguments;
int block_size;
long progress;
const char* fault;

Thread& self() { return threads[threadIdx.x]; }

__attribute__((noinline)) void yield() {
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

void meet(Barrier& barrier, int count) {
  progress++;
  int passes = barrier.passes;
  if (++barrier.waiting == count) barrier = {0, passes + 1};
  while (barrier.passes == passes) yield();
}

// Every lane's offer. Two sets take turns, since a lane can be one exchange ahead of another but not two.
const Offer* exchange(Offer offer) {
  Offer* all = offers[self().exchanges++ % 2];
  all[threadIdx.x] = offer;
  meet(warp_barriers[threadIdx.x / 32], 32);
  return all + threadIdx.x / 32 * 32;
}

void live() {
  for (;;) {
    void** a = arguments;
    kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    self().running = false;
    progress++;
    yield();
  }
}

__attribute__((noinline)) void resume(int index) {
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  if (self().created) _longjmp(self().resume, 1);
  self().created = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, STACK_BYTES};
  makecontext(&context, live, 0);
  setcontext(&context);
}

void run_block() {
  for (int i = 0; i < block_size; i++) {
    Thread& thread = threads[i];
    thread.running = true, thread.awaited = false, thread.exchanges = thread.groups = thread.copies = 0;
  }
  for (bool running = true; running && !fault;) {
    long before = progress;
    running = false;
    for (int turn = 0; turn < block_size; turn++) {
      // Alternate blocks go backwards, so that neither order can hide a race.
      int index = (blockIdx.x + blockIdx.y) % 2 ? block_size - 1 - turn : turn;
      if (threads[index].running) resume(index), running = true;
    }
    if (running && progress == before) fault = "threads wait for others that never come";
  }
}

float half(uint word, int index) {
  _Float16 value;
  memcpy(&value, (char*)&word + 2 * index, 2);
  return value;
}

template <class T> T aligned(const void* p) {
  if ((uintptr_t)p % sizeof(T)) fault = "a misaligned load";
  T value;
  memcpy(&value, p, sizeof(T));
  return value;
}
}  // namespace

extern "C" const char* launch(decltype(kernel) function, void** pointers, int width, int height, int size) {
  kernel = function, arguments = pointers, block_size = size, fault = nullptr;
  for (blockIdx.y = 0; blockIdx.y < height && !fault; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < width && !fault; blockIdx.x++) {
      run_block();
      if (!blockIdx.y && !threads[0].awaited) fault = "the kernel never waits for earlier launches";
    }
  if (fault) {
    for (Thread& thread : threads) thread.created = false;
    block_barrier = {};
    memset(warp_barriers, 0, sizeof warp_barriers);
  }
  return fault;
}

void __syncthreads() { meet(block_barrier, block_size); }

float __shfl_sync(uint, float value, int source) {
  Offer offer;
  memcpy(offer.words, &value, 4);
  memcpy(&value, exchange(offer)[source % 32].words, 4);
  return value;
}

float __shfl_xor_sync(uint mask, float value, int stride) { return __shfl_sync(mask, value, threadIdx.x ^ stride); }

uint __byte_perm(uint a, uint b, uint selectors) {
  uint64_t bytes = (uint64_t)b << 32 | a;
  uint result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

void mma(float4& r, uint4 a, uint2 b, float4 c) {
  const Offer* lanes = exchange({{a.x, a.y, a.z, a.w, b.x, b.y}});
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++)
      (&c.x)[i] += half(lanes[row % 8 * 4 + k % 8 / 2].words[row / 8 + k / 8 * 2], k % 2) *
                   half(lanes[column * 4 + k % 8 / 2].words[4 + k / 8], k % 2);
  }
  r = c;
}

uint pack_halves(float low, float high) {
  _Float16 halves[2] = {(_Float16)low, (_Float16)high};
  uint word;
  memcpy(&word, halves, 4);
  return word;
}

void unpack_halves(float2& r, uint word) { r = {half(word, 0), half(word, 1)}; }
uint subtract_halves(uint a, uint b) { return pack_halves(half(a, 0) - half(b, 0), half(a, 1) - half(b, 1)); }
uint multiply_halves(uint a, uint b) { return pack_halves(half(a, 0) * half(b, 0), half(a, 1) * half(b, 1)); }
uint mask_and_set(uint a, uint mask, uint set) { return (a & mask) | set; }
float quick_exp2(float x) { return exp2f(x); }
void stream2(uint2& r, const uint* p, int at) { r = aligned<uint2>(p + at); }
void stream4(uint4& r, const uint* p, int at) { r = aligned<uint4>(p + at); }
void load2(uint2& r, const uint* p, int at) { r = aligned<uint2>(p + at); }
void load4(uint4& r, const uint* p, int at) { r = aligned<uint4>(p + at); }

void prefetch(const void* p, int bytes) {
  if ((uintptr_t)p % 16 || bytes % 16 || bytes <= 0) fault = "a prefetch is not of whole 16-byte units";
}

void add_in_memory(float4* p, float4 v) { *p = {p->x + v.x, p->y + v.y, p->z + v.z, p->w + v.w}; }

// A copy spoils its target at once, and arrives as late as it may.
void copy_async(void* to, const void* from) {
  aligned<uint4>(to), aligned<uint4>(from);
  memset(to, 255, 16);
  self().pending[self().copies++] = {to, from, self().groups};
}

void commit_copies() { self().groups++; }

static void await_copies(int pending) {
  Thread& thread = self();
  int kept = 0;
  for (int i = 0; i < thread.copies; i++) {
    Copy copy = thread.pending[i];
    if (copy.group < thread.groups - pending) memcpy(copy.to, copy.from, 16);
    else thread.pending[kept++] = copy;
  }
  thread.copies = kept;
}

void await_copies_but_0() { await_copies(0); }
void await_copies_but_1() { await_copies(1); }
void admit_next_launch() {}
void await_earlier_launches() { self().awaited = true; }
