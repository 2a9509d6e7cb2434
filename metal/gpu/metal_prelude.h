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

INLINE float copysign(float size, float sign) {
  return metal::copysign(size, sign);
}

INLINE float max(float a, float b) {
  return metal::precise::fmax(a, b);
}

// NaN in `b` comes through.
INLINE float min(float a, float b) {
  return a < b ? a : b;
}

INLINE float fma(float a, float b, float c) {
  return metal::precise::fma(a, b, c);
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

INLINE float reciprocal(float x) {
  return metal::fast::divide(1.0f, x);
}

INLINE float float_of_bits(unsigned bits) {
  return as_type<float>(bits);
}

// Takes the low half of `bits`.
INLINE float float_of_float16_bits(unsigned bits) {
  return float(as_type<half>(ushort(bits)));
}

template <typename T>
INLINE device T* advance(device T* pointer, int64_t count) {
  return pointer + count;
}

INLINE float shuffle_xor(float x, int distance) {
  return metal::simd_shuffle_xor(x, ushort(distance));
}

INLINE void barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

INLINE void device_barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_device);
}

} // namespace losses
