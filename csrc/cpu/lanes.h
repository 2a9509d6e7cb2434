// One vector register of floats, at the width of the instruction set that this
// file is compiled for. A wider type would be split up, and run far slower.

#if defined(__AVX512F__)
enum { kLanes = 16, kPackWidth = 2 };
#elif defined(__AVX2__)
enum { kLanes = 8, kPackWidth = 4 };
#else
enum { kLanes = 4, kPackWidth = 4 };
#endif

constexpr bool kAlignsPacks = false;
constexpr bool kSweepsBack = false;
constexpr float kInfinity = __builtin_inff();
constexpr float kNaN = __builtin_nanf("");

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using LaneMask = Ints;

INLINE Lanes splat(float x) {
  return x - Lanes{};
}

INLINE Lanes splat(Lanes x) {
  return x;
}

INLINE Lanes lane_numbers() {
  Lanes numbers{};
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = float(i);
  return numbers;
}

INLINE Lanes where(LaneMask mask, Lanes yes, Lanes no) {
  return mask ? yes : no;
}

INLINE LaneMask both(LaneMask a, LaneMask b) {
  return a & b;
}

INLINE bool any(LaneMask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#elif defined(__x86_64__)
  return _mm_movemask_ps(__m128(mask));
#else
  return vmaxvq_u32(uint32x4_t(mask));
#endif
}

INLINE Lanes abs(Lanes x) {
  return Lanes(Bits(x) & 0x7fffffffu);
}

// The second argument wins against NaN.
INLINE Lanes max(Lanes a, Lanes b) {
  return a > b ? a : b;
}

// Results below the smallest normal float are 0.
INLINE Lanes exp(Lanes x) {
  // x = n ln 2 + r. Adding `kRounder` leaves n, with the exponent's bias, in
  // the low bits. ln 2 comes in two pieces, of which the first multiplies
  // exactly.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  const Lanes rounded = x * 1.44269504f + kRounder;
  const Lanes n = rounded - kRounder;
  const Lanes r = x - n * 0.693359375f + n * 2.12194440e-4f;
  // A minimax fit for |r| <= ln 2 / 2, good to 3e-9.
  Lanes series = r * 0.00138144669f + 0.00836878051f;
  series = series * r + 0.0416683942f;
  series = series * r + 0.166665201f;
  series = series * r + 0.499999934f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const Lanes result = series * Lanes(Bits(rounded) << 23);
  return x < -87.3f ? Lanes{} : x > 88.5f ? splat(kInfinity) : result;
}

INLINE Lanes log(Lanes x) {
  // x = m 2^n, with m between sqrt(1/2) and sqrt(2).
  constexpr std::int32_t kSqrtHalf = 0x3f3504f3;
  const LaneMask subnormal = x < 0x1p-126f;
  const Bits bits = Bits(subnormal ? x * 0x1p23f : x);
  const Ints exponent = Ints(bits - kSqrtHalf) >> 23;
  const Lanes m = Lanes(bits - (Bits(exponent) << 23));
  const Lanes n = __builtin_convertvector(exponent - (subnormal & 23), Lanes);
  // log m = 2 atanh s
  const Lanes s = (m - 1.0f) / (m + 1.0f);
  const Lanes z = s * s;
  const Lanes series =
      (((z * (2.0f / 9) + 2.0f / 7) * z + 2.0f / 5) * z + 2.0f / 3) * z + 2.0f;
  const Lanes result = n * 0.693147181f + s * series;
  const Lanes special = x == 0.0f ? splat(-kInfinity) : x > 0.0f ? x : splat(kNaN);
  return both(x > 0.0f, x < kInfinity) ? result : special;
}

// The same operations for a row's own scalars.

INLINE float where(bool mask, float yes, float no) {
  return mask ? yes : no;
}

INLINE bool any(bool mask) {
  return mask;
}

INLINE float abs(float x) {
  return __builtin_fabsf(x);
}

INLINE float max(float a, float b) {
  return a > b ? a : b;
}

INLINE float exp(float x) {
  return __builtin_expf(x);
}

INLINE float log(float x) {
  return __builtin_logf(x);
}

// One thread works through a row part alone, so its team is its own lanes.
struct Team {
  static constexpr int rank = 0;
  static constexpr int size = 1;

  INLINE float max(Lanes x) const {
    return fold(x, [](float a, float b) { return a > b ? a : b; });
  }

  INLINE float sum(Lanes x) const {
    return fold(x, [](float a, float b) { return a + b; });
  }

 private:
  template <int kCount = kLanes, typename Join>
  static INLINE float fold(Lanes x, Join join, int first = 0) {
    if constexpr (kCount == 1) {
      return x[first];
    } else {
      constexpr int half = kCount / 2;
      return join(fold<half>(x, join, first), fold<half>(x, join, first + half));
    }
  }
};
