// The Jensen-Shannon divergence of p, the softmax of the targets, and q, that
// of the inputs, for beta strictly inside (0, 1):
//
//   m = beta * p + (1 - beta) * q
//   loss = beta * KL(p || m) + (1 - beta) * KL(q || m)

// One pack of the terms of both sums, negated. Each is also its sum's gradient
// by its distribution's log-probabilities.
struct JsTerms {
  Pack of_inputs; // q * log(m / q)
  Pack of_targets; // p * log(m / p)
};

// One logarithm serves both sums: that of m over the leader, which is whichever
// of p and q has the larger share in m. That ratio lies between the leader's
// weight and twice that.
struct Mixture {
  float beta;
  float one_minus_beta;
  float even; // The log p - log q at which the shares are equal.
  // A weight below 0.4 takes the ratio too far from 1, so it is divided by
  // twice that weight, which is this divisor.
  float divisor;
  float log_divisor;

  INLINE JsTerms terms(PairPack c) const thread {
    const Mask p_leads = even < c.log_ratio;
    Pack r = c.log_ratio;
    if (RARELY(!all_finite(lane_sum(r)))) {
      // An infinite log-ratio would only ever multiply a probability of 0.
      r = where(abs(r) < kInfinity, r, 0.0f);
    }
    Pack leader = where(p_leads, c.p, c.q);
    Pack difference = c.excess * where(p_leads, one_minus_beta, filled(-beta));
    Pack logs = filled(0.0f);
    if (divisor < 0.8f) {
      const Mask is_light = where(p_leads, beta, filled(one_minus_beta)) < 0.5f;
      // No `abs`: a leader that has underflowed is behind, and `sum` below must
      // stay positive.
      const Pack gap = c.p * beta - c.q * one_minus_beta;
      leader = where(is_light, leader * divisor, leader);
      difference = where(is_light, where(p_leads, -gap, gap), difference);
      logs = where(is_light, log_divisor, logs);
    }
    // The 1e-37 keeps it finite where the probabilities underflow.
    const Pack sum = leader * 2.0f + 1e-37f + difference;
    logs = logs + log_of_near_ratio(difference, sum);
    return JsTerms{
        c.q * (logs + where(p_leads, r, 0.0f)),
        c.p * (logs - where(p_leads, 0.0f, r))};
  }
};

INLINE Mixture mixture_of(float beta, float one_minus_beta) {
  const float divisor = 2.0f * (beta < one_minus_beta ? beta : one_minus_beta);
  const float even = log(one_minus_beta) - log(beta);
  return Mixture{beta, one_minus_beta, even, divisor, log(divisor)};
}

template <typename Row>
INLINE void js_logits(thread Row& row) {
  const bool counted = row.apply_mask();
  AnchorReducer unused;
  const auto pair = find_softmaxes(row, unused, false);
  const Mixture mixture =
      mixture_of(row.params->beta, row.params->one_minus_beta);
  const float inputs_weight = -mixture.one_minus_beta * pair.unit;
  const float targets_weight = -mixture.beta * pair.unit;
  const float inputs_cotangent = row.cotangent() * inputs_weight;
  const float targets_cotangent = row.cotangent() * targets_weight;

  // The last pass needs the terms again. One side's can be kept.
  const bool keeps = Row::kCanKeep && !row.params->targets_grad;

  SoftmaxVjpReducer input_sums;
  SoftmaxVjpReducer target_sums;
  FOR_PACKS(cursor, row.pass()) {
    const PairPack c = pair.at(row, cursor);
    const JsTerms terms = mixture.terms(c);
    input_sums.add(pair.of_inputs, c.inputs, terms.of_inputs);
    if (row.params->targets_grad) {
      target_sums.add(pair.of_targets, c.targets, terms.of_targets);
    } else {
      target_sums.others.add(terms.of_targets);
    }
    if (keeps) {
      row.keep(cursor, terms.of_inputs);
    }
  }
  const SoftmaxVjp inputs = row.reduce(input_sums);
  const SoftmaxVjp targets = row.reduce(target_sums);
  const float loss =
      inputs_weight * inputs.sum() + targets_weight * targets.sum();
  row.set_result(counted ? at_least_zero(loss) : 0.0f);

  if (keeps) {
    FOR_PACKS(cursor, row.pass(row.wants_grad())) {
      const SoftmaxPack q = pair.of_inputs.at(cursor, row.inputs(cursor));
      row.set_inputs_grad(
          cursor,
          inputs.to_logits(
              pair.of_inputs, q, row.kept(cursor), inputs_cotangent));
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
              pair.of_inputs, c.inputs, terms.of_inputs, inputs_cotangent));
    }
    if (row.params->targets_grad) {
      row.set_targets_grad(
          cursor,
          targets.to_logits(
              pair.of_targets, c.targets, terms.of_targets, targets_cotangent));
    }
  }
}
