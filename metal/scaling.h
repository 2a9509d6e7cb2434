// From logits to the scores that go into a softmax: gain * squash(logit).
//
//                    gain    squash(x)
//   without a cap    scale   x
//   with one         cap     tanh(x * squeeze), where squeeze = scale / cap
//
// A softmax applies the gain after it has subtracted its peak. That keeps the
// digits of logits with a large offset, and costs nothing: the exponential
// needs a factor anyway.

struct Squashed {
  Pack value;
  Pack slope; // Of the tanh.
};

struct Scaling {
  float gain;
  float squeeze; // 0 without a cap.

  INLINE Squashed squash(Pack x) const thread {
    if (!caps()) {
      return Squashed{x, x};
    }
    // tanh u is u less a Pade term near 0, and 1 less an exponential term
    // beyond. That term also gives the slope where 1 - tanh^2 would cancel.
    const Pack u = abs(x) * squeeze;
    const Pack square = u * u;
    const Pack e = exp2(u * (-2.0f * kLog2E));
    const Mask small = u < 0.75f;
    const Pack term =
        where(small, u * square * (square * 14.0f + 315.0f), e + e) /
        where(small, (square * 15.0f + 420.0f) * square + 945.0f, e + 1.0f);
    const Pack size = where(small, u, 1.0f) - term;
    return Squashed{
        where(x == -kInfinity, x, where(x < 0.0f, -size, size)),
        where(small, 1.0f - size, term) * (1.0f + size)};
  }

  // A gradient by scores becomes one by logits through this factor, which goes
  // into the row's cotangent, and then through `unsquash`.
  INLINE float steepness() const thread {
    return caps() ? gain * squeeze : gain;
  }

  INLINE Pack unsquash(Pack gradient, Pack slope) const thread {
    if (caps()) {
      gradient = gradient * slope;
    }
    return gradient;
  }

  // exp(gain * x), for an x that is not far above 0.
  template <typename Value>
  INLINE Value exp_of(Value x) const thread {
    return exp2(x * (gain * kLog2E));
  }

 private:
  INLINE bool caps() const thread {
    return squeeze > 0.0f;
  }
};
