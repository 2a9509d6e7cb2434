// The Jensen-Shannon divergence of p, the softmax of the targets, and q, that
// of the inputs, for beta strictly inside (0, 1):
//
//   m = beta * p + (1 - beta) * q
//   loss = beta * KL(p || m) + (1 - beta) * KL(q || m)

// One pack of the terms of both sums. Each is also the loss's gradient by its
// distribution's log-probabilities.
struct JsTerms {
  Pack of_inputs; // (1 - beta) * q * log(q / m)
  Pack of_targets; // beta * p * log(p / m)
};

// One logarithm serves both sums: that of m over the leader, which is whichever
// of p and q has the larger share in m. That ratio lies between the leader's
// weight and twice that.
struct Mixture {
  float beta;
  float one_minus_beta;
  // A weight below 0.4 takes the ratio too far from 1, so it is divided by
  // twice that weight, which is this unit.
  float unit;
  float log_unit;

  INLINE JsTerms terms(PairPack c) const thread {
    const Pack p_share = c.p * beta;
    const Pack q_share = c.q * one_minus_beta;
    const Mask p_leads = q_share < p_share;
    Pack leader = where(p_leads, c.p, c.q);
    Pack difference = c.excess * where(p_leads, one_minus_beta, filled(-beta));
    Pack logs = filled(0.0f);
    if (unit < 0.8f) {
      const Mask is_light = where(p_leads, beta, filled(one_minus_beta)) < 0.5f;
      leader = where(is_light, leader * unit, leader);
      difference = where(is_light, -abs(p_share - q_share), difference);
      logs = where(is_light, log_unit, logs);
    }
    // The 1e-37 keeps it finite where the probabilities underflow.
    const Pack m = p_share + q_share;
    logs = logs + log_of_near_ratio(difference, m + leader + 1e-37f);
    return JsTerms{
        weigh(q_share, where(p_leads, -c.log_ratio, 0.0f) - logs),
        weigh(p_share, where(p_leads, 0.0f, c.log_ratio) - logs)};
  }
};

INLINE Mixture mixture_of(float beta, float one_minus_beta) {
  const float unit = 2.0f * (beta < one_minus_beta ? beta : one_minus_beta);
  return Mixture{beta, one_minus_beta, unit, log(unit)};
}

template <typename Row>
INLINE void js_logits(thread Row& row) {
  const bool counted = row.apply_mask();
  AnchorReducer unused;
  const auto pair = find_softmaxes(row, unused, false);
  const float cotangent = row.cotangent();
  const Mixture mixture =
      mixture_of(row.params->beta, row.params->one_minus_beta);

  // The last pass needs the terms again. One side's can be kept.
  const bool keeps = Row::kCanKeep && !row.params->targets_grad;

  SoftmaxVjpReducer input_sums;
  SoftmaxVjpReducer target_sums;
  FOR_PACKS(cursor, row.pass()) {
    const PairPack c = pair.at(row, cursor);
    const JsTerms terms = mixture.terms(c);
    input_sums.add(pair.of_inputs, c.inputs, terms.of_inputs);
    target_sums.add(pair.of_targets, c.targets, terms.of_targets);
    if (keeps) {
      row.keep(cursor, terms.of_inputs);
    }
  }
  const SoftmaxVjp inputs = row.reduce(input_sums);
  const SoftmaxVjp targets = row.reduce(target_sums);
  row.set_result(counted ? at_least_zero(inputs.sum() + targets.sum()) : 0.0f);

  if (keeps) {
    FOR_PACKS(cursor, row.pass(row.wants_grad())) {
      const SoftmaxPack q = pair.of_inputs.at(cursor, row.inputs(cursor));
      row.set_inputs_grad(
          cursor,
          inputs.to_logits(pair.of_inputs, q, row.kept(cursor), cotangent));
    }
    return;
  }
  FOR_PACKS(cursor, row.pass(row.wants_grad())) {
    const PairPack c = pair.at(row, cursor);
    const JsTerms terms = mixture.terms(c);
    if (row.params->inputs_grad) {
      row.set_inputs_grad(
          cursor,
          inputs.to_logits(
              pair.of_inputs, c.inputs, terms.of_inputs, cotangent));
    }
    if (row.params->targets_grad) {
      row.set_targets_grad(
          cursor,
          targets.to_logits(
              pair.of_targets, c.targets, terms.of_targets, cotangent));
    }
  }
}
