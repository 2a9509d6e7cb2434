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

  INLINE Capped softcap(Pack x) const thread {
    if (!has_softcap()) {
      return Capped{x, x};
    }
    // tanh u is u less a Pade term near 0, and 1 less an exponential term
    // beyond. That term also gives the derivative where 1 - tanh^2 cancels.
    const Pack u = abs(x) * tanh_scale;
    const Pack square = u * u;
    const Pack e = exp2(u * (-2.0f * kLog2E));
    const Mask small = u < 0.75f;
    const Pack term =
        where(small, u * square * (square * 14.0f + 315.0f), e + e) /
        where(small, (square * 15.0f + 420.0f) * square + 945.0f, e + 1.0f);
    const Pack size = where(small, u, 1.0f) - term;
    return Capped{
        where(x == -kInfinity, x, where(x < 0.0f, -size, size)),
        where(small, 1.0f - size, term) * (1.0f + size)};
  }

  // The chain rule from scores to logits has two steps. This is the constant
  // factor, which a loss folds into the row's cotangent.
  INLINE float grad_scale() const thread {
    return has_softcap() ? scale * tanh_scale : scale;
  }

  // The other step: multiplies by the tanh's derivative, if there is a softcap.
  INLINE Pack softcap_vjp(Pack gradient, Pack derivative) const thread {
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

 private:
  INLINE bool has_softcap() const thread {
    return tanh_scale > 0.0f;
  }
};
