// Divergences between two rows of logits. The targets' softmax is p, and the
// inputs' q.

// Two softmaxes, class by class.
struct Comparison {
  Classes inputs;
  Classes targets;
  Pack q;
  Pack p;
  Pack gap; // log p - log q
  Pack excess; // q - p
};

template <typename Row>
struct SoftmaxPair {
  typename Row::Found of_inputs;
  typename Row::Found of_targets;
  float gain_ratio; // Exactly 1 for equal gains, so that twins have no gap.
  float gap_at_peaks;

  INLINE Comparison compare(thread Row& row, Step step) const thread {
    const Classes x = of_inputs.at(step, row.inputs(step));
    const Classes t = of_targets.at(step, row.targets(step));
    const Pack q = of_inputs.probs(x);
    const Pack p = of_targets.probs(t);
    const Pack gap =
        (t.offset - x.offset * gain_ratio) * of_targets.scaling.gain +
        gap_at_peaks;
    // Where q - p would cancel, take it from the series of p * expm1(-gap).
    const Pack series =
        ((gap * (1.0f / 24) - 1.0f / 6) * gap + 0.5f) * gap - 1.0f;
    const Pack excess = where(abs(gap) < 1.0f / 16, p * gap * series, q - p);
    return Comparison{x, t, q, p, gap, excess};
  }
};

// Takes the first sweep.
template <typename Row>
INLINE SoftmaxPair<Row> find_softmaxes(thread Row& row) {
  auto input_exps = row.exps_of(kOfInputs);
  auto target_exps = row.exps_of(kOfTargets);
  for (Step step = row.sweep(); step.more(); step.next()) {
    input_exps.add(step, row.inputs(step));
    target_exps.add(step, row.targets(step));
  }
  const auto q = row.softmax(input_exps);
  const auto p = row.softmax(target_exps);
  return SoftmaxPair<Row>{
      q,
      p,
      q.scaling.gain / p.scaling.gain,
      log_quotient(q.sum(), p.sum(), q.rest - p.rest)};
}

// Rounding can leave a divergence just below 0.
INLINE float at_least_zero(float loss) {
  return loss < 0.0f ? 0.0f : loss;
}

// KL(p || q)
template <typename Row>
INLINE void kl_logits(thread Row& row) {
  const bool counted = row.apply_mask();
  const SoftmaxPair<Row> pair = find_softmaxes(row);
  const Scaling scaling = row.scaling_of(kOfInputs);
  const float cotangent = row.cotangent();
  const float scale = cotangent * scaling.steepness();

  // The targets' gradient needs the finished sum, and so a third sweep.
  const bool third_sweep = row.params->targets_grad;

  // The excesses add up to 0. With them no term is negative, and the rounding
  // errors of the two softmaxes cancel.
  Sum sum;
  BackwardSum sums;
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Comparison c = pair.compare(row, step);
    const Pack terms = weigh(c.p, c.gap);
    sum.add(terms + c.excess);
    if (third_sweep) {
      sums.add(pair.of_targets, c.targets, terms);
    } else if (row.params->inputs_grad) {
      row.set_inputs_grad(
          step, scaling.unsquash(c.excess * scale, c.inputs.slope));
    }
  }
  const float loss = at_least_zero(row.total(sum));
  row.set_loss(counted ? loss : 0.0f);
  if (!third_sweep) {
    return;
  }

  const Backward backward = row.total(sums);
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Comparison c = pair.compare(row, step);
    const Pack terms = weigh(c.p, c.gap);
    row.set_targets_grad(
        step, backward.to_logits(pair.of_targets, c.targets, terms, cotangent));
    if (row.params->inputs_grad) {
      row.set_inputs_grad(
          step, scaling.unsquash(c.excess * scale, c.inputs.slope));
    }
  }
}

// With m = beta * p + (1 - beta) * q, each side's share of the Jensen-Shannon
// terms. These are the gradients by its log-probabilities too.
struct MixtureTerms {
  Pack of_inputs; // (1 - beta) * q * log(q / m)
  Pack of_targets; // beta * p * log(p / m)
};

INLINE MixtureTerms mixture_terms(Comparison c, const constant Params* params) {
  const Pack p_share = c.p * params->beta;
  const Pack q_share = c.q * params->one_minus_beta;
  // One logarithm serves both: log(m / the side with the larger share), which
  // is always finite. A floor keeps it so where probabilities underflow.
  const float least = 1e-37f;
  const Mask p_leads = q_share < p_share;
  const Pack fall = log_quotient(
      p_share + q_share + least,
      where(p_leads, c.p, c.q) + least,
      c.excess * where(p_leads, params->one_minus_beta, filled(-params->beta)));
  return MixtureTerms{
      weigh(q_share, where(p_leads, -c.gap, 0.0f) - fall),
      weigh(p_share, where(p_leads, 0.0f, c.gap) - fall)};
}

// beta * KL(p || m) + (1 - beta) * KL(q || m), for beta strictly inside (0, 1).
template <typename Row>
INLINE void js_logits(thread Row& row) {
  const bool counted = row.apply_mask();
  const SoftmaxPair<Row> pair = find_softmaxes(row);
  const float cotangent = row.cotangent();

  BackwardSum input_sums;
  BackwardSum target_sums;
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Comparison c = pair.compare(row, step);
    const MixtureTerms terms = mixture_terms(c, row.params);
    input_sums.add(pair.of_inputs, c.inputs, terms.of_inputs);
    target_sums.add(pair.of_targets, c.targets, terms.of_targets);
  }
  const Backward inputs = row.total(input_sums);
  const Backward targets = row.total(target_sums);
  row.set_loss(counted ? at_least_zero(inputs.sum() + targets.sum()) : 0.0f);

  for (Step step = row.sweep(row.wants_grad()); step.more(); step.next()) {
    const Comparison c = pair.compare(row, step);
    const MixtureTerms terms = mixture_terms(c, row.params);
    if (row.params->inputs_grad) {
      row.set_inputs_grad(
          step,
          inputs.to_logits(
              pair.of_inputs, c.inputs, terms.of_inputs, cotangent));
    }
    if (row.params->targets_grad) {
      row.set_targets_grad(
          step,
          targets.to_logits(
              pair.of_targets, c.targets, terms.of_targets, cotangent));
    }
  }
}
