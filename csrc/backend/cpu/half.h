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

INLINE Lanes from_bfloat16(Halves x) {
  return Lanes(widen(x) << 16);
}

// Leaves the bfloat16 in each lane's upper half. A NaN is cut off instead, as
// rounding could carry its payload into the sign. Arithmetic has made it quiet.
INLINE Bits round_to_bfloat16(Lanes x) {
  const Bits bits = Bits(x);
#if defined(__AVX512F__)
  const __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
  const __m512i own = __m512i(bits), half = _mm512_set1_epi32(0x8000);
  const __mmask16 is_odd =
      _mm512_mask_test_epi32_mask(is_number, own, _mm512_set1_epi32(0x10000));
  const __m512i down =
      _mm512_mask_add_epi32(own, is_number, own, _mm512_set1_epi32(0x7fff));
  return Bits(_mm512_mask_add_epi32(down, is_odd, own, half));
#else
  return bits + ((0x7fffu + ((bits >> 16) & 1u)) & Bits(x == x));
#endif
}

// Two vectors fill one, which takes fewer shuffles than narrowing each.
INLINE Bits to_bfloat16(Lanes first, Lanes second) {
  const Bits a = round_to_bfloat16(first), b = round_to_bfloat16(second);
#if defined(__AVX512F__)
  const Bits pair = __builtin_convertvector(lane_indices(), Bits);
  const Bits upper_halves = pair * 0x40004u + 0x30001u;
  return Bits(
      _mm512_permutex2var_epi16(__m512i(a), __m512i(upper_halves), __m512i(b)));
#elif defined(__AVX2__)
  return Bits(_mm256_permute4x64_epi64(
      _mm256_packus_epi32(__m256i(a >> 16), __m256i(b >> 16)), 0b11011000));
#elif defined(__x86_64__)
  return Bits(_mm_packs_epi32(__m128i(Ints(a) >> 16), __m128i(Ints(b) >> 16)));
#else
  return Bits(vuzp2q_u16(uint16x8_t(a), uint16x8_t(b)));
#endif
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
  return __builtin_convertvector(value | ((Bits(x) >> 16) & 0x8000u), Halves);
#else
  return Halves(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x))));
#endif
}
