// From logits to scores, the numbers that go into a softmax:
//
//   score = scale * capped(logit)
//
//                       scale         capped(x)
//   without a softcap   logit_scale   x
//   with one            softcap       tanh(x * tanh_scale)
//
// Here tanh_scale = logit_scale / softcap. A softmax multiplies by `scale`
// after it has subtracted the row's max. Logits that share a large offset then
// lose no digits, and it costs nothing, as the exponential needs a factor
// anyway.

struct Capped {
  Pack value;
  Pack derivative; // Of the tanh, by its argument.
};

struct Scaling {
  float scale;
  float tanh_scale; // 0 without a softcap.

  // A logit must get the same bits in every pass, or it would no longer equal
  // the row's max.
  INLINE Capped softcap(Pack x) const thread {
    if (!has_softcap()) {
      return Capped{x, x};
    }
    // Up to |u| = 1, which is the cap, tanh u is a fit that is good to 6e-9.
    const Pack u = x * tanh_scale;
    const Pack square = u * u;
    Pack fit = square * -3.58451944e-4f + 2.30136444e-3f;
    fit = (fit * square - 7.94610567e-3f) * square + 2.14866567e-2f;
    fit = (fit * square - 5.38798012e-2f) * square + 1.33323446e-1f;
    fit = fit * square - 3.33332956e-1f;
    const Pack near = fma(u * square, fit, u);
    Capped capped{near, 1.0f - near * near};
    const Lanes farthest = lane_max(square);
    if (any(1.0f < farthest)) {
      // Beyond, it comes from e = 2 exp(-2 |u|), and so does the derivative,
      // where 1 - tanh^2 would cancel.
      const Pack e = exp2(abs(u) * (-2.0f * kLog2E) + 1.0f);
      const Pack share = reciprocal(e * 0.5f + 1.0f);
      const Pack size = fma(-e, share, filled(1.0f));
      const Pack gap = e * share; // 1 - size
      const Mask is_far = 1.0f < square;
      capped.value = where(is_far, copysign(size, u), near);
      capped.derivative = where(is_far, fma(gap, size, gap), capped.derivative);
      if (any(farthest == kInfinity)) {
        capped.value = where(x == -kInfinity, x, capped.value);
      }
    }
    return capped;
  }

  // The chain rule from scores to logits has two steps. This is the constant
  // factor, which a loss folds into the row's cotangent.
  INLINE float grad_scale() const thread {
    return has_softcap() ? scale * tanh_scale : scale;
  }

  // The other step: multiplies by the tanh's derivative, if there is a softcap.
  template <typename Value>
  INLINE Value softcap_vjp(Value gradient, Value derivative) const thread {
    if (has_softcap()) {
      gradient = gradient * derivative;
    }
    return gradient;
  }

  // Returns exp(scale * x), for an x that is not far above 0.
  template <typename Value>
  INLINE Value exp_of(Value x) const thread {
    return exp2(x * (scale * kLog2E));
  }

  INLINE bool has_softcap() const thread {
    return tanh_scale > 0.0f;
  }
};
