// The backward pass of a log-softmax. From g, a gradient by log-probabilities,
// it gives g - p * sum(g), the gradient by scores.
//
// For a class with p close to 1 that difference would cancel, so the sum keeps
// that class's term apart.
struct SoftmaxVjp {
  float confident;
  float others;

  INLINE float sum() const thread {
    return confident + others;
  }

  // Returns the gradient by one pack of logits.
  INLINE Pack to_logits(
      Softmax softmax,
      SoftmaxPack classes,
      Pack g,
      float cotangent) const thread {
    const float share = sum() / softmax.sum();
    Pack by_scores = g - classes.exps * share;
    // Under an infinite sum, every pack needs `weigh`.
    const float limit =
        abs(share) < kInfinity ? softmax.confident_exp() : -1.0f;
    if (RARELY(any(limit < lane_max(classes.exps)))) {
      by_scores = where(
          softmax.is_confident(classes),
          (confident * softmax.sum_without_max - others) / softmax.sum(),
          g - weigh(classes.exps, filled(share)));
    }
    return softmax.scaling.softcap_vjp(
        by_scores * (cotangent * softmax.scaling.grad_scale()),
        classes.cap_derivative);
  }
};

// Finds the anchor: the input at the class of the largest target.
//
// KL's gradient by the targets is p * (r - sum(p * r)), with r = log p - log q.
// Where a mask such as -1e9 covers the classes that p favours, each r is huge
// and that difference cancels. A constant may be taken off every r, so there
// the kernels take the anchor off the inputs first, which is exact.
struct AnchorReducer {
  ArgMax best;

  INLINE void add(Pack inputs, Pack targets) thread {
    best.add(targets, inputs);
  }

  // Returns the anchor after `scaling`'s softcap.
  template <typename Row>
  INLINE float reduce(thread Row& row, Scaling scaling) const thread {
    const Pack anchor = filled(row.reduce(best).index);
    return first_lane(scaling.softcap(anchor).value.at[0]);
  }
};

// Says whether a row needs its anchor, from about the log-ratio of that class.
INLINE bool needs_anchor(float log_ratio) {
  return 4.0f < log_ratio && log_ratio < kInfinity;
}

// Adds up g, in the pass before the one that writes the gradient.
struct SoftmaxVjpReducer {
  using Result = SoftmaxVjp;

  Sum confident;
  Sum others;

  INLINE void add(Softmax softmax, SoftmaxPack classes, Pack g) thread {
    if (RARELY(any(softmax.confident_exp() < lane_max(classes.exps)))) {
      const Mask is_confident = softmax.is_confident(classes);
      confident.add(where(is_confident, g, 0.0f));
      g = where(is_confident, 0.0f, g);
    }
    others.add(g);
  }

  INLINE SoftmaxVjp join(SimdLanes lanes) const thread {
    const float first = confident.join(lanes);
    return SoftmaxVjp{first, others.join(lanes)};
  }

  INLINE void take(SoftmaxVjp result, bool exists) thread {
    confident.take(result.confident, exists);
    others.take(result.others, exists);
  }

  template <typename Parts>
  INLINE SoftmaxVjp
  join_parts(thread Parts& parts, SoftmaxVjp own) const thread {
    const float first = confident.join_parts(parts, own.confident);
    return SoftmaxVjp{first, others.join_parts(parts, own.others)};
  }
};
