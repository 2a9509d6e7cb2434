// Arithmetic that float32 gets wrong when it is written the obvious way. A
// `Value` is a float, Lanes or a Pack.

static constant constexpr float kLog2E = 1.44269504f;

// The lowest finite float.
INLINE float lowest() {
  return -3.40282347e38f;
}

INLINE bool all_finite(Lanes x) {
  return !any(x - x != 0.0f);
}

// Returns weight * value, but 0 for a weight of 0 even if the value is
// infinite or NaN. So a class without probability never counts.
template <typename Value>
INLINE Value weigh(Value weight, Value value) {
  return where(weight == 0.0f, weight, weight * value);
}

// Returns log(top / bottom), given top - bottom too. It keeps its relative
// accuracy as top nears bottom, where a difference of logarithms is noise.
template <typename Value>
INLINE Value log_quotient(Value top, Value bottom, Value difference) {
  const auto close = abs(difference) < bottom * 0.5f;
  const Value part = where(close, difference, top) / bottom;
  const Value ratio = where(close, part + 1.0f, part);
  return log(ratio) + where(close, part - (ratio - 1.0f), 0.0f);
}

// Returns log(a / b) from a - b and a + b, for a ratio between 0.4 and 2.5. It
// is 2 atanh of their quotient, by a fit that is good to 7e-8.
INLINE Pack log_of_near_ratio(Pack difference, Pack sum) {
  const Pack s = difference * reciprocal(sum);
  const Pack square = s * s;
  Pack fit = (square * 0.329796612f + 0.267586768f) * square + 0.401153326f;
  fit = fit * square + 0.666644216f;
  return (fit * square + 2.0f) * s;
}

// Returns log((a + offset) / (b + offset)).
INLINE Pack log_ratio(Pack a, Pack b, float offset) {
  Pack result = log_quotient(a + offset, b + offset, a - b);
  // The ratio can leave float32's range while its logarithm does not.
  const Mask extreme = 87.0f < abs(result);
  if (any(extreme)) {
    result = where(extreme, log(a + offset) - log(b + offset), result);
  }
  return result;
}

// Returns log(1 + exp(x)).
INLINE float softplus(float x) {
  const float small = exp2(-abs(x) * kLog2E);
  return (x < 0.0f ? 0.0f : x) + log_quotient(1.0f + small, 1.0f, small);
}

// Returns 1 - exp(x), for x <= 0, from a series where it would cancel.
INLINE float one_minus_exp(float x) {
  float series = 1.0f;
  UNROLL for (int n = 7; n > 1; --n) series = series * x * (1.0f / n) + 1.0f;
  return x < -0.25f ? 1.0f - exp2(x * kLog2E) : -x * series;
}

// Clips a divergence, which rounding can leave just below 0. NaN stays.
INLINE float at_least_zero(float loss) {
  return loss < 0.0f ? 0.0f : loss;
}
