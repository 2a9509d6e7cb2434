// KL(p || q), where p is the softmax of the targets and q that of the inputs.
template <typename Row>
INLINE void kl_logits(thread Row& row) {
  const bool counted = row.apply_mask();
  // The targets' gradient needs the finished sum, and so a third pass.
  const bool has_third_pass = row.params->targets_grad;
  AnchorReducer anchors;
  const auto pair = find_softmaxes(row, anchors, has_third_pass);
  const Scaling scaling = row.scaling_of(kInputs);
  const float cotangent = row.cotangent();
  const float factor = cotangent * scaling.grad_scale() * pair.unit;
  const float anchor = has_third_pass ? anchors.reduce(row, scaling) : 0.0f;

  // Two loops, as in the first pass.
  Sum sum;
  FOR_PACKS(cursor, row.pass(!has_third_pass)) {
    const PairPack c = pair.at(row, cursor);
    sum.add(pair.kl_sum(c));
    if (row.params->inputs_grad) {
      row.set_inputs_grad(
          cursor,
          scaling.softcap_vjp(c.excess * factor, c.inputs.cap_derivative));
    }
  }
  SoftmaxVjpReducer vjp_sums;
  FOR_PACKS(cursor, row.same_pass(has_third_pass)) {
    const Pack x = row.inputs(cursor);
    const PairPack c = pair.at(cursor, x, row.targets(cursor));
    sum.add(pair.kl_sum(c));
    vjp_sums.add(pair.of_targets, c.targets, pair.anchored_terms(c, x, anchor));
  }
  const float loss = at_least_zero(row.reduce(sum));
  row.set_result(counted ? loss : 0.0f);
  if (!has_third_pass) {
    return;
  }

  const SoftmaxVjp vjp = row.reduce(vjp_sums);
  FOR_PACKS(cursor, row.pass()) {
    const Pack x = row.inputs(cursor);
    const PairPack c = pair.at(cursor, x, row.targets(cursor));
    const Pack terms = pair.anchored_terms(c, x, anchor);
    row.set_targets_grad(
        cursor, vjp.to_logits(pair.of_targets, c.targets, terms, cotangent));
    if (row.params->inputs_grad) {
      row.set_inputs_grad(
          cursor,
          scaling.softcap_vjp(c.excess * factor, c.inputs.cap_derivative));
    }
  }
}
