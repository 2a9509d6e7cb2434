// Conversions between Lanes and the two half-precision types. All of them round
// to the nearest value, and ties to the even one.

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE Bits widen(Halves x) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// Every lane must fit in 16 bits.
INLINE Halves narrow(Bits x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i low = _mm256_castsi256_si128(__m256i(x));
  return Halves(_mm_packus_epi32(low, _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

INLINE Lanes from_bfloat16(Halves x) {
  return Lanes(widen(x) << 16);
}

INLINE Halves to_bfloat16(Lanes x) {
  const Bits bits = Bits(x);
  const Bits rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  // Rounding could carry a NaN's payload into the sign.
  return narrow(x == x ? rounded : Bits{} + 0x7fc0u);
}

INLINE Lanes from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(__x86_64__)
  const Bits bits = widen(x);
  const Bits magnitude = (bits & 0x7fffu) << 13;
  // The product moves the exponent's bias and normalizes subnormals.
  const Bits finite = Bits(Lanes(magnitude) * 0x1p112f);
  const Bits value =
      (bits & 0x7c00u) == 0x7c00u ? magnitude | 0x7f800000u : finite;
  return Lanes(value | (bits & 0x8000u) << 16);
#else
  return Lanes(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(x))));
#endif
}

INLINE Halves to_float16(Lanes x) {
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__x86_64__)
  const Lanes size = abs(x);
  const Bits bits = Bits(size);
  const Bits normal =
      (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Beside 0.5, a float's last bit is worth one float16 subnormal.
  const Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));
  const Bits special = size == size ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits value = size < 0x1p-14f ? subnormal
      : size < 0x1p16f               ? normal
                                     : special;
  return narrow(value | ((Bits(x) >> 16) & 0x8000u));
#else
  return Halves(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x))));
#endif
}
