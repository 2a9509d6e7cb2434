// What the kernels take from Metal. cuda_prelude.h offers the same names.

#include <metal_stdlib>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

namespace losses {

using loss_float32 = float;
using loss_float16 = half;
using loss_bfloat16 = bfloat;

static constant constexpr float kInfinity = INFINITY;
static constant constexpr float kNaN = NAN;

// From macOS 15 on, a function without `precise` may assume finite arguments.
INLINE float abs(float x) {
  return metal::precise::fabs(x);
}

INLINE float max(float a, float b) {
  return metal::precise::fmax(a, b);
}

INLINE float exp(float x) {
  return metal::precise::exp(x);
}

INLINE float exp2(float x) {
  return metal::precise::exp2(x);
}

INLINE float log(float x) {
  return metal::precise::log(x);
}

INLINE float shuffle_xor(float x, int distance) {
  return metal::simd_shuffle_xor(x, ushort(distance));
}

INLINE void barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

} // namespace losses
