// The softmaxes of two rows of logits, for a divergence. The targets' softmax
// is p, and the inputs' is q.

// One pack of classes under both. `q`, `p` and `excess` are still to be
// multiplied by the pair's `unit`, which a loss can fold into a sum or a
// cotangent. So p is just the targets' exps.
struct PairPack {
  SoftmaxPack inputs;
  SoftmaxPack targets;
  Pack q;
  Pack p;
  Pack log_ratio; // log p - log q
  Pack excess; // q - p
};

template <typename AnySoftmax>
struct SoftmaxPair {
  AnySoftmax of_inputs;
  AnySoftmax of_targets;
  // Exactly 1 for equal scales, so that equal logits give exact zeros.
  float scale_ratio;
  float log_ratio_of_sums;
  float unit; // Of a PairPack.
  float q_per_exp;
  // In a pack with no p above this, q - p is a plain difference.
  float negligible;

  // Returns the difference of the scores, from each side's capped logits less a
  // constant.
  INLINE Pack score_gap(Pack inputs, Pack targets) const thread {
    return (targets - inputs * scale_ratio) * of_targets.scaling.scale;
  }

  // Adds up the terms of KL(p || q), each with its q - p. Those add up to 0,
  // but with them no term is negative, and the two softmaxes' rounding errors
  // cancel.
  INLINE Lanes kl_sum(PairPack c) const thread {
    const Lanes sum = lane_sum(fma(c.p, c.log_ratio, c.excess));
    if (RARELY(!all_finite(sum))) { // A class may be masked.
      return lane_sum(weigh(c.p * unit, c.log_ratio) + c.excess * unit);
    }
    return sum * unit;
  }

  // Returns the terms p * r for the targets' gradient. r is log p - log q, or
  // in a row that needs its anchor, that less a constant.
  INLINE Pack
  anchored_terms(PairPack c, Pack inputs, float anchor) const thread {
    const float fall = (of_inputs.row_max - anchor) * of_inputs.scaling.scale;
    Pack r = c.log_ratio;
    if (needs_anchor(fall + log_ratio_of_sums)) {
      const Pack capped = of_inputs.scaling.softcap(inputs).value;
      r = score_gap(capped - anchor, c.targets.offset);
    }
    return weigh(c.p * unit, r);
  }

  template <typename Row>
  INLINE PairPack at(thread Row& row, Cursor cursor) const thread {
    row.fetch_both(cursor);
    return at(cursor, row.inputs(cursor), row.targets(cursor));
  }

  INLINE PairPack at(Cursor cursor, Pack inputs, Pack targets) const thread {
    const SoftmaxPack x = of_inputs.at(cursor, inputs);
    const SoftmaxPack t = of_targets.at(cursor, targets);
    const Pack p = t.exps;
    const Pack r = score_gap(x.offset, t.offset) + log_ratio_of_sums;
    Pack excess = fma(x.exps, filled(q_per_exp), -p);
    if (RARELY(negligible < kInfinity && any(negligible < lane_max(p)))) {
      // Where q - p would cancel, take it from the series of p * expm1(-r).
      const Pack series = ((r * (1.0f / 24) - 1.0f / 6) * r + 0.5f) * r - 1.0f;
      excess = where(abs(r) < 1.0f / 16, p * r * series, excess);
    }
    return PairPack{x, t, x.exps * q_per_exp, p, r, excess};
  }

  // Keeps the series only where it adds accuracy. The sums tell how far apart
  // the two best probabilities are. If far, q - p has a large entry, beside
  // which all rounding is small. If near, the rounding of an unlikely class is
  // small beside that of the best. If all but equal, so may be the whole rows,
  // and any rounding would hide their divergence.
  INLINE void spare_the_series() thread {
    const float gap = abs(log_ratio_of_sums);
    if (of_targets.sum_without_max * unit < 256.0f * gap) {
      negligible = gap < 1.0f / 16 ? 1.0f / 8 : kInfinity;
    }
  }
};

template <typename AnySoftmax>
INLINE SoftmaxPair<AnySoftmax> pair_of(AnySoftmax q, AnySoftmax p) {
  return SoftmaxPair<AnySoftmax>{
      q,
      p,
      q.scaling.scale / p.scaling.scale,
      log_quotient(q.sum(), p.sum(), q.sum_without_max - p.sum_without_max),
      1.0f / p.sum(),
      p.sum() / q.sum(),
      0.0f};
}

// Finds both softmaxes, in the row's first pass. That pass also feeds `anchor`,
// if it is wanted.
template <typename Row>
INLINE SoftmaxPair<typename Row::RowSoftmax>
find_softmaxes(thread Row& row, thread AnchorReducer& anchor, bool is_wanted) {
  auto of_inputs = row.softmax_reducer(kInputs);
  auto of_targets = row.softmax_reducer(kTargets);
  // Two loops, since a branch in one would slow the usual case on a GPU.
  FOR_PACKS(cursor, row.pass(!is_wanted)) {
    row.fetch_both(cursor);
    of_inputs.add(cursor, row.inputs(cursor));
    of_targets.add(cursor, row.targets(cursor));
  }
  if (is_wanted) {
    FOR_PACKS(cursor, row.same_pass(true)) {
      const Pack x = row.inputs(cursor);
      const Pack t = row.targets(cursor);
      of_inputs.add(cursor, x);
      of_targets.add(cursor, t);
      anchor.add(x, t);
    }
  }
  const auto q = row.softmax(of_inputs);
  auto pair = pair_of(q, row.softmax(of_targets));
  pair.spare_the_series();
  return pair;
}
