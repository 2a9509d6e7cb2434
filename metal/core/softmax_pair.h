// The softmaxes of two rows of logits, for a divergence. The targets' softmax
// is p, and the inputs' is q.

// One pack of classes under both.
struct PairPack {
  SoftmaxPack inputs;
  SoftmaxPack targets;
  Pack q;
  Pack p;
  Pack log_ratio; // log p - log q
  Pack excess; // q - p

  // Returns the terms of KL(p || q), each with its q - p. Those add up to 0,
  // but with them no term is negative, and the two softmaxes' rounding errors
  // cancel.
  INLINE Pack kl_terms() const thread {
    return weigh(p, log_ratio) + excess;
  }
};

template <typename AnySoftmax>
struct SoftmaxPair {
  AnySoftmax of_inputs;
  AnySoftmax of_targets;
  // Exactly 1 for equal scales, so that equal logits give exact zeros.
  float scale_ratio;
  float log_ratio_of_sums;

  // Returns the difference of the scores, from each side's capped logits less a
  // constant.
  INLINE Pack score_gap(Pack inputs, Pack targets) const thread {
    return (targets - inputs * scale_ratio) * of_targets.scaling.scale;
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
    return weigh(c.p, r);
  }

  template <typename Row>
  INLINE PairPack at(thread Row& row, Cursor cursor) const thread {
    return at(cursor, row.inputs(cursor), row.targets(cursor));
  }

  INLINE PairPack at(Cursor cursor, Pack inputs, Pack targets) const thread {
    const SoftmaxPack x = of_inputs.at(cursor, inputs);
    const SoftmaxPack t = of_targets.at(cursor, targets);
    const Pack q = of_inputs.probs(x);
    const Pack p = of_targets.probs(t);
    const Pack r = score_gap(x.offset, t.offset) + log_ratio_of_sums;
    // Where q - p would cancel, take it from the series of p * expm1(-r).
    const Pack series = ((r * (1.0f / 24) - 1.0f / 6) * r + 0.5f) * r - 1.0f;
    const Pack excess = where(abs(r) < 1.0f / 16, p * r * series, q - p);
    return PairPack{x, t, q, p, r, excess};
  }
};

template <typename AnySoftmax>
INLINE SoftmaxPair<AnySoftmax> pair_of(AnySoftmax q, AnySoftmax p) {
  return SoftmaxPair<AnySoftmax>{
      q,
      p,
      q.scaling.scale / p.scaling.scale,
      log_quotient(q.sum(), p.sum(), q.sum_without_max - p.sum_without_max)};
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
    const Pack x = row.inputs(cursor);
    const Pack t = row.targets(cursor);
    of_inputs.add(cursor, x);
    of_targets.add(cursor, t);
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
  return pair_of(q, row.softmax(of_targets));
}
