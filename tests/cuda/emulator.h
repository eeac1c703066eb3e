// What emitted kernels use of CUDA, for a host compiler. emulator.cc has the other half.
typedef unsigned int uint;

#define VECTORS(T, name)                                                              \
  struct alignas(8) name##2 { T x, y; };                                              \
  struct alignas(16) name##4 { T x, y, z, w; };                                       \
  static inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  static inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, uint)
VECTORS(unsigned short, ushort)
typedef unsigned short ushort;

#define __global__
#define __maxnreg__(count)
// Blocks run one after another.
#define __shared__ static
// GCC allows no `alignas` after `static`.
#define alignas(bytes) __attribute__((aligned(16)))

extern uint2 threadIdx, blockIdx;

template <class T> static inline T min(T a, T b) { return b < a ? b : a; }
template <class T> static inline T max(T a, T b) { return a < b ? b : a; }
extern "C" float sqrtf(float), log2f(float);

void __syncthreads();
float __shfl_sync(uint mask, float value, int source);
float __shfl_xor_sync(uint mask, float value, int stride);
uint __byte_perm(uint a, uint b, uint selectors);

void mma(float4& r, uint4 a, uint2 b, float4 c);
uint pack_halves(float low, float high);
void unpack_halves(float2& r, uint word);
uint subtract_halves(uint a, uint b);
uint multiply_halves(uint a, uint b);
uint mask_and_set(uint a, uint mask, uint set);
float quick_exp2(float x);
void load2(uint2& r, const uint* p, int at), stream2(uint2& r, const uint* p, int at);
void load4(uint4& r, const uint* p, int at), stream4(uint4& r, const uint* p, int at);
void prefetch(const void* p, int bytes);
void add_in_memory(float4* p, float4 v);
void copy_async(void* to, const void* from);
void commit_copies();
void await_copies_but_0(), await_copies_but_1();
void admit_next_launch();
void await_earlier_launches();
