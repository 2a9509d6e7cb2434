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

INLINE float max(float a, float b) {
  return fmaxf(a, b);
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

INLINE float shuffle_xor(float x, int distance) {
  return __shfl_xor_sync(0xffffffffu, x, distance);
}

INLINE void barrier() {
  __syncthreads();
}

} // namespace losses
