// Arithmetic that float32 gets wrong when it is written the obvious way.

static constant constexpr float kLowest = -3.40282347e38f;

// 0 times anything is 0, so that a class without probability never counts.
INLINE Pack weigh(Pack weight, Pack value) {
  return where(weight == 0.0f, 0.0f, weight * value);
}

// log((a + offset) / (b + offset)), for floats or Packs. It keeps its relative
// accuracy as a nears b, where a difference of logarithms is rounding noise.
template <typename Value>
INLINE Value log_ratio(Value a, Value b, float offset) {
  const Value top = a + offset;
  const Value bottom = b + offset;
  const auto close = abs(a - b) < bottom * 0.5f;
  const Value quotient = where(close, a - b, top) / bottom;
  const Value ratio = where(close, quotient + 1.0f, quotient);
  const Value rounded_away = where(close, quotient - (ratio - 1.0f), 0.0f);
  Value result = log(ratio) + rounded_away;

  // The ratio can leave float32's range while its logarithm does not.
  const auto extreme = 87.0f < abs(result);
  if (any(extreme)) {
    result = where(extreme, log(top) - log(bottom), result);
  }
  return result;
}

// A sum that tracks what rounding drops, so its error does not grow with the
// length of the row.
struct Sum {
  Lanes rounded = splat(0.0f);
  Lanes dropped = splat(0.0f);

  INLINE void add(Pack x) thread {
    const Lanes term = lane_sum(x);
    const Lanes next = rounded + term;
    dropped = dropped + (term - (next - rounded));
    rounded = next;
  }

  INLINE Lanes value() const thread {
    return where(abs(rounded) < kInfinity, rounded + dropped, rounded);
  }
};

// softmax(x) = exp(x - peak) / (1 + rest).
//
// `peak` is a logit at most 1 below the largest. Its own term, the 1, stays out
// of `rest`: a confident row's loss and gradient are all in the digits that
// adding it would round away.
struct Softmax {
  float peak;
  float rest;

  INLINE float sum() const thread {
    return 1.0f + rest;
  }

  INLINE float log_sum() const thread {
    return log_ratio(rest, 0.0f, 1.0f);
  }
};

// Finds a Softmax in one sweep, each lane with a peak of its own.
struct SoftmaxSum {
  Lanes peak = splat(-kInfinity);
  Sum rest;

  INLINE void add(Pack x) thread {
    // Moving the peak only for a clear rise saves an exp in most steps, and
    // keeps rescaling errors from piling up along sorted logits.
    const Lanes top = lane_max(x);
    LaneMask rises = 1.0f < top - peak;
    if (any(rises)) {
      const Lanes scale = where(rises, exp(peak - top), splat(1.0f));
      rest.rounded = rest.rounded * scale + where(rises, scale, splat(0.0f));
      rest.dropped = rest.dropped * scale;
      peak = where(rises, top, peak);
      EACH(i) { // Take the new peak out of the pack, once.
        const LaneMask is_peak = both(rises, x.at[i] == top);
        x.at[i] = where(is_peak, splat(-kInfinity), x.at[i]);
        rises = rises ^ is_peak;
      }
    }
    // A finite shift keeps leading -inf from making NaN.
    rest.add(exp(x - repeat(max(peak, splat(kLowest)))));
  }

  // Joins the lanes of a whole team.
  INLINE Softmax join(thread Team& team) const thread {
    const float top = team.max(peak);
    const LaneMask leads = peak == top;
    const Lanes scale = exp(peak - max(top, kLowest));
    const Lanes own_term = where(leads, splat(0.0f), scale);
    const float others = team.sum(rest.value() * scale + own_term);
    const float ties = team.sum(where(leads, splat(1.0f), splat(0.0f))) - 1.0f;
    return Softmax{top, others + ties};
  }
};
