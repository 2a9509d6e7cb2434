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

INLINE JsTerms js_terms(PairPack c, const constant Params* params) {
  const Pack p_share = c.p * params->beta;
  const Pack q_share = c.q * params->one_minus_beta;
  // One logarithm serves both: that of m over whichever of p and q has the
  // larger share in it, which is always finite. `least` keeps it finite where
  // the probabilities underflow.
  const float least = 1e-37f;
  const Mask p_leads = q_share < p_share;
  const Pack log_m_ratio = log_quotient(
      p_share + q_share + least,
      where(p_leads, c.p, c.q) + least,
      c.excess * where(p_leads, params->one_minus_beta, filled(-params->beta)));
  return JsTerms{
      weigh(q_share, where(p_leads, -c.log_ratio, 0.0f) - log_m_ratio),
      weigh(p_share, where(p_leads, 0.0f, c.log_ratio) - log_m_ratio)};
}

template <typename Row>
INLINE void js_logits(thread Row& row) {
  const bool counted = row.apply_mask();
  const auto pair = find_softmaxes(row);
  const float cotangent = row.cotangent();

  SoftmaxVjpReducer input_sums;
  SoftmaxVjpReducer target_sums;
  for (Cursor cursor = row.pass(); cursor.more(); cursor.next()) {
    const PairPack c = pair.at(row, cursor);
    const JsTerms terms = js_terms(c, row.params);
    input_sums.add(pair.of_inputs, c.inputs, terms.of_inputs);
    target_sums.add(pair.of_targets, c.targets, terms.of_targets);
  }
  const SoftmaxVjp inputs = row.reduce(input_sums);
  const SoftmaxVjp targets = row.reduce(target_sums);
  row.set_result(counted ? at_least_zero(inputs.sum() + targets.sum()) : 0.0f);

  const bool needed = row.wants_grad();
  for (Cursor cursor = row.pass(needed); cursor.more(); cursor.next()) {
    const PairPack c = pair.at(row, cursor);
    const JsTerms terms = js_terms(c, row.params);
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
