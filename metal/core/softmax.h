// A row's softmax: a few scalars, from which any pack of probabilities can be
// computed again.

// One pack of classes under their softmax.
struct SoftmaxPack {
  Pack offset; // Each capped logit, less the row's max.
  Pack exps; // exp(scale * offset): the probabilities, times the row's sum.
  Pack cap_derivative;
};

// softmax(x) = exp(scale * (x - row_max)) / (1 + sum_without_max), where x are
// the capped logits.
//
// `row_max` is a logit whose score is at most 1 below the best. Its own term,
// the 1, stays out of the sum. In a confident row the other terms are tiny, and
// they are all of the loss and gradient; adding 1 would round them away.
struct Softmax {
  Scaling scaling;
  float row_max;
  float sum_without_max;
  float weighted_sum; // Of exps * offset, if the reducer was asked for it.

  INLINE float sum() const thread {
    return 1.0f + sum_without_max;
  }

  INLINE float log_sum() const thread {
    return log_quotient(sum(), 1.0f, sum_without_max);
  }

  INLINE float logsumexp() const thread {
    return scaling.scale * row_max + log_sum();
  }

  INLINE float log_prob(float capped_logit) const thread {
    return scaling.scale * (capped_logit - row_max) - log_sum();
  }

  // Gives a softmax of nothing but -inf probabilities of 0 instead of NaN.
  INLINE void allow_empty() thread {
    if (row_max == -kInfinity) {
      row_max = 0.0f;
      sum_without_max -= sum_without_max; // A NaN stays.
    }
  }

  // Returns 1 - p for the class with this exp, also where p is close to 1.
  INLINE float complement(float own_exp) const thread {
    return (sum_without_max + (1.0f - own_exp)) / sum();
  }

  INLINE SoftmaxPack at(Cursor, Pack logits) const thread {
    const Capped x = scaling.softcap(logits);
    const Pack offset = x.value - row_max;
    return SoftmaxPack{offset, scaling.exp_of(offset), x.derivative};
  }

  INLINE Pack probs(SoftmaxPack classes) const thread {
    return classes.exps * (1.0f / sum());
  }

  // Marks the class that holds over half the probability, if there is one.
  INLINE Mask is_confident(SoftmaxPack classes) const thread {
    return classes.offset == (sum_without_max < 1.0f ? 0.0f : kNaN);
  }
};

// Returns the class of a row's arg-max, or -1 if the row has no softmax.
INLINE float prediction(Softmax softmax, MaxAndIndex best) {
  return softmax.sum() == softmax.sum() ? best.index : -1.0f;
}

// The online softmax: finds a Softmax in one pass. Each lane has a running max,
// and rescales its sums when that rises.
template <bool kWithWeightedSum>
struct SoftmaxReducer {
  using Result = Softmax;

  Scaling scaling;
  Lanes running_max = splat(-kInfinity);
  Sum sum_without_max = Sum{};
  Sum weighted_sum = Sum{};

  // Adds a pack of logits, and returns them capped.
  INLINE Pack add(Cursor, Pack logits) thread {
    const Pack x = scaling.softcap(logits).value;
    add_capped(x);
    return x;
  }

  INLINE Softmax join(thread Team& team) const thread {
    const float top = team.max(running_max);
    const LaneMask has_max = running_max == top;
    const Lanes shift = running_max - max(top, lowest());
    const Lanes factor = scaling.exp_of(shift);
    const Lanes own_term = where(has_max, splat(0.0f), factor);
    const float others = team.sum(sum_without_max.value() * factor + own_term);
    const float ties =
        team.sum(where(has_max, splat(1.0f), splat(0.0f))) - 1.0f;
    Softmax softmax{scaling, top, others + ties, 0.0f};
    if (kWithWeightedSum) {
      softmax.weighted_sum =
          team.sum(weigh(factor, weighted_sum.value() + weighted_shift(shift)));
    }
    return softmax;
  }

  template <typename Parts>
  INLINE Softmax join_parts(thread Parts& parts, Softmax own) const thread {
    const int64_t maxes = parts.save(own.row_max);
    const int64_t sums = parts.save(own.sum_without_max);
    const int64_t weighted_sums =
        kWithWeightedSum ? parts.save(own.weighted_sum) : 0;
    SoftmaxReducer of_maxes{scaling};
    for (Cursor cursor = parts.pass(); cursor.more(); cursor.next()) {
      of_maxes.add_capped(parts.read(maxes, cursor, -kInfinity));
    }
    Softmax whole = of_maxes.join(parts.team);

    Sum more_sum;
    Sum more_weighted;
    for (Cursor cursor = parts.pass(); cursor.more(); cursor.next()) {
      const Pack shift = parts.read(maxes, cursor, -kInfinity) - whole.row_max;
      const Pack factor = scaling.exp_of(shift);
      const Pack sum = parts.read(sums, cursor, 0.0f);
      more_sum.add(factor * sum);
      if (kWithWeightedSum) {
        more_weighted.add(weigh(
            factor, parts.read(weighted_sums, cursor, 0.0f) + shift * sum));
      }
    }
    whole.sum_without_max += more_sum.join(parts.team);
    if (kWithWeightedSum) {
      whole.weighted_sum += more_weighted.join(parts.team);
    }
    return whole;
  }

  INLINE void add_capped(Pack x) thread {
    // Moving the max only for a rise of over 1 saves an exp for most packs, and
    // keeps rescaling errors from piling up along sorted logits.
    const Lanes top = lane_max(x);
    LaneMask rises = 1.0f < (top - running_max) * scaling.scale;
    if (any(rises)) {
      const Lanes shift = where(rises, running_max - top, splat(0.0f));
      const Lanes factor = scaling.exp_of(shift);
      if (kWithWeightedSum) {
        weighted_sum.rescale(weighted_shift(shift), factor);
      }
      sum_without_max.rescale(where(rises, splat(1.0f), splat(0.0f)), factor);
      running_max = where(rises, top, running_max);
      EACH(i) { // Take the new max out of the pack, once.
        const LaneMask is_max = both(rises, x.at[i] == top);
        x.at[i] = where(is_max, splat(-kInfinity), x.at[i]);
        rises = rises ^ is_max;
      }
    }
    // While every logit so far is -inf, subtracting the max would give NaN.
    const Pack offset = x - repeat(max(running_max, splat(lowest())));
    const Pack exps = scaling.exp_of(offset);
    sum_without_max.add(exps);
    if (kWithWeightedSum) {
      weighted_sum.add(weigh(exps, offset));
    }
  }

  // What the weighted sum gains when every offset so far changes by `shift`.
  INLINE Lanes weighted_shift(Lanes shift) const thread {
    return shift * (1.0f + sum_without_max.value());
  }
};
