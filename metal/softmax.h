// A row's softmax: finding it, reading it, and carrying a gradient through it.

// The lowest finite float. As a stand-in for the peak, it keeps leading -inf
// from making NaN.
INLINE float lowest() {
  return -3.40282347e38f;
}

// One pack of classes under their softmax.
struct Classes {
  Pack offset; // From the peak, before the gain.
  Pack exps; // Each probability, times the softmax's sum.
  Pack slope;
};

// softmax(x) = exp(gain * (x - peak)) / (1 + rest), for squashed logits x.
//
// `peak` scores at most 1 below the best class. Its own term, the 1, stays out
// of `rest`: a confident row's loss and gradient are all in the digits that
// adding it would round away.
struct Softmax {
  Scaling scaling;
  float peak;
  float rest;
  float moment; // The sum of exps * offset, if it was asked for.

  INLINE float sum() const thread {
    return 1.0f + rest;
  }

  INLINE float log_sum() const thread {
    return log_quotient(sum(), 1.0f, rest);
  }

  INLINE float logsumexp() const thread {
    return scaling.gain * peak + log_sum();
  }

  // 1 - p for the class with this exp. Near certainty it has to come from the
  // other classes' share.
  INLINE float complement(float own) const thread {
    return (rest + (1.0f - own)) / sum();
  }

  INLINE Classes at(Step, Pack logits) const thread {
    const Squashed x = scaling.squash(logits);
    const Pack offset = x.value - peak;
    return Classes{offset, scaling.exp_of(offset), x.slope};
  }

  INLINE Pack probs(Classes classes) const thread {
    return classes.exps * (1.0f / sum());
  }

  // Marks the class that holds over half the probability, if there is one.
  INLINE Mask is_confident(Classes classes) const thread {
    return classes.offset == (rest < 1.0f ? 0.0f : kNaN);
  }
};

// Finds a Softmax in one sweep, each lane with a peak of its own.
template <bool kWithMoment>
struct SoftmaxSum {
  using Total = Softmax;

  Scaling scaling;
  Lanes peak = splat(-kInfinity);
  Sum rest = Sum{};
  Sum moment = Sum{};

  // Returns the logits squashed.
  INLINE Pack add(Step, Pack logits) thread {
    const Pack x = scaling.squash(logits).value;
    add_squashed(x);
    return x;
  }

  INLINE Softmax join(thread Team& team) const thread {
    const float top = team.max(peak);
    const LaneMask leads = peak == top;
    const Lanes fall = peak - max(top, lowest());
    const Lanes scale = scaling.exp_of(fall);
    const Lanes own_term = where(leads, splat(0.0f), scale);
    const float others = team.sum(rest.value() * scale + own_term);
    const float ties = team.sum(where(leads, splat(1.0f), splat(0.0f))) - 1.0f;
    Softmax softmax{scaling, top, others + ties, 0.0f};
    if (kWithMoment) {
      softmax.moment = team.sum(weigh(scale, moment.value() + moved(fall)));
    }
    return softmax;
  }

  template <typename Parts>
  INLINE Softmax join_parts(thread Parts& parts, Softmax own) const thread {
    const int64_t peaks = parts.save(own.peak);
    const int64_t rests = parts.save(own.rest);
    const int64_t moments = kWithMoment ? parts.save(own.moment) : 0;
    SoftmaxSum of_peaks{scaling};
    for (Step step = parts.sweep(); step.more(); step.next()) {
      of_peaks.add_squashed(parts.read(peaks, step, -kInfinity));
    }
    Softmax whole = of_peaks.join(parts.team);

    Sum more_rest;
    Sum more_moment;
    for (Step step = parts.sweep(); step.more(); step.next()) {
      const Pack fall = parts.read(peaks, step, -kInfinity) - whole.peak;
      const Pack scale = scaling.exp_of(fall);
      const Pack part_rest = parts.read(rests, step, 0.0f);
      more_rest.add(scale * part_rest);
      if (kWithMoment) {
        more_moment.add(
            weigh(scale, parts.read(moments, step, 0.0f) + fall * part_rest));
      }
    }
    whole.rest += more_rest.join(parts.team);
    if (kWithMoment) {
      whole.moment += more_moment.join(parts.team);
    }
    return whole;
  }

  INLINE void add_squashed(Pack x) thread {
    // Moving the peak only for a clear rise saves an exp in most steps, and
    // keeps rescaling errors from piling up along sorted logits.
    const Lanes top = lane_max(x);
    LaneMask rises = 1.0f < (top - peak) * scaling.gain;
    if (any(rises)) {
      const Lanes fall = where(rises, peak - top, splat(0.0f));
      const Lanes scale = scaling.exp_of(fall);
      if (kWithMoment) {
        moment.rescale(moved(fall), scale);
      }
      rest.rescale(where(rises, splat(1.0f), splat(0.0f)), scale);
      peak = where(rises, top, peak);
      EACH(i) { // Take the new peak out of the pack, once.
        const LaneMask is_peak = both(rises, x.at[i] == top);
        x.at[i] = where(is_peak, splat(-kInfinity), x.at[i]);
        rises = rises ^ is_peak;
      }
    }
    const Pack offset = x - repeat(max(peak, splat(lowest())));
    const Pack exps = scaling.exp_of(offset);
    rest.add(exps);
    if (kWithMoment) {
      moment.add(weigh(exps, offset));
    }
  }

  // What the moment gains when every offset so far changes by `fall`.
  INLINE Lanes moved(Lanes fall) const thread {
    return fall * (1.0f + rest.value());
  }
};

// Turns g, a gradient by log-probabilities, into g - p * sum(g), the one by
// scores. For a confident class that difference would cancel, so the sum keeps
// its term apart.
struct Backward {
  float confident;
  float others;

  INLINE float sum() const thread {
    return confident + others;
  }

  INLINE Pack to_logits(
      Softmax softmax,
      Classes classes,
      Pack g,
      float cotangent) const thread {
    const Pack by_scores = where(
        softmax.is_confident(classes),
        (confident * softmax.rest - others) / softmax.sum(),
        g - weigh(softmax.probs(classes), filled(sum())));
    return softmax.scaling.unsquash(
        by_scores * (cotangent * softmax.scaling.steepness()), classes.slope);
  }
};

struct BackwardSum {
  using Total = Backward;

  Sum confident;
  Sum others;

  INLINE void add(Softmax softmax, Classes classes, Pack g) thread {
    const Mask is_confident = softmax.is_confident(classes);
    if (any(is_confident)) {
      confident.add(where(is_confident, g, 0.0f));
      g = where(is_confident, 0.0f, g);
    }
    others.add(g);
  }

  INLINE Backward join(thread Team& team) const thread {
    const float first = confident.join(team);
    return Backward{first, others.join(team)};
  }

  template <typename Parts>
  INLINE Backward join_parts(thread Parts& parts, Backward own) const thread {
    const float first = confident.join_parts(parts, own.confident);
    return Backward{first, others.join_parts(parts, own.others)};
  }
};
