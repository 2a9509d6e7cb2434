// metal_prelude.h in CUDA's words: a warp is a simdgroup, and pointers carry no
// address space. MLX compiles with the device as the default execution space.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/cstdint>
#include <cuda/std/limits>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

namespace losses {

using cuda::std::int32_t;
using cuda::std::int64_t;
using loss_float32 = float;
using loss_float16 = __half;
using loss_bfloat16 = __nv_bfloat16;

constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
constexpr float kNaN = cuda::std::numeric_limits<float>::quiet_NaN();

INLINE float abs(float x) {
  return fabsf(x);
}

INLINE float copysign(float size, float sign) {
  return copysignf(size, sign);
}

INLINE float max(float a, float b) {
  return fmaxf(a, b);
}

INLINE float min(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float lower;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(lower) : "f"(a), "f"(b));
  return lower;
#else
  return a < b ? a : b;
#endif
}

INLINE float fma(float a, float b, float c) {
  return fmaf(a, b, c);
}

INLINE float exp(float x) {
  return expf(x);
}

// What exp2f runs, without its three instructions for results below 1e-38.
INLINE float exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

INLINE float log(float x) {
  return logf(x);
}

INLINE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

INLINE float float_of_bits(unsigned bits) {
  return __uint_as_float(bits);
}

INLINE float float_of_float16_bits(unsigned bits) {
  return __half2float(__ushort_as_half(bits));
}

// The compiler would undo this sum, and add three terms for every address.
template <typename T>
INLINE T* advance(T* pointer, int64_t count) {
  auto address = __cvta_generic_to_global(pointer + count);
  asm("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

INLINE float shuffle_xor(float x, int distance) {
  return __shfl_xor_sync(0xffffffffu, x, distance);
}

INLINE void device_barrier() {
  __syncthreads();
}

INLINE void barrier() {
  __syncthreads();
}

} // namespace losses
