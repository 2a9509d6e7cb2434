// Cross-entropy as in cross_entropy.h, where t is a row of probabilities. They
// need not add up to 1.

struct SoftTargets {
  Pack mass;
  Pack derivative; // Of the mass, by the target.
  Mask is_major; // The target is over a half.
};

template <typename Row>
INLINE SoftTargets soft_targets(thread Row& row, Cursor cursor) {
  const float smoothing = row.label_smoothing();
  const float share = smoothing / float(row.params->classes);
  const Pack t = row.targets(cursor, 0.0f);
  const Pack weights = row.has(kClassWeights) ? row.class_weights(cursor)
                                              : cursor.inside(filled(1.0f));
  return SoftTargets{
      weights * (t * (1.0f - smoothing) + share),
      weights * (1.0f - smoothing),
      0.5f < t};
}

template <typename Row>
INLINE void soft_cross_entropy(thread Row& row) {
  const bool counted = row.apply_mask();
  const Scaling scaling = row.scaling_of(kInputs);
  auto reducer = row.softmax_reducer(kInputs);
  // Two sums, so that a nearly certain class does not round away the others.
  Sum majors;
  Sum minors;
  FOR_PACKS(cursor, row.pass()) {
    reducer.add(cursor, row.inputs(cursor));
    const SoftTargets t = soft_targets(row, cursor);
    majors.add(where(t.is_major, t.mass, 0.0f));
    minors.add(where(t.is_major, 0.0f, t.mass));
  }
  const auto softmax = row.softmax(reducer);
  const float major = row.reduce(majors);
  const float minor = row.reduce(minors);
  const float log_sum = softmax.log_sum();
  const ZLoss z_loss = z_loss_of(softmax, row.params->z_loss);
  const float cotangent = row.cotangent();

  Sum offsets;
  FOR_PACKS(cursor, row.pass()) {
    const SoftmaxPack q = softmax.at(cursor, row.inputs(cursor));
    const SoftTargets t = soft_targets(row, cursor);
    offsets.add(weigh(t.mass, q.offset));
    if (row.params->inputs_grad) {
      const Pack probs = softmax.probs(q);
      const Pack q_factor = (major - t.mass) + (minor + z_loss.derivative);
      const Pack complement = where(
          softmax.is_confident(q), softmax.complement(1.0f), 1.0f - probs);
      const Pack grad = (q_factor * probs - t.mass * complement) *
          (cotangent * scaling.grad_scale());
      row.set_inputs_grad(cursor, scaling.softcap_vjp(grad, q.cap_derivative));
    }
    if (row.params->targets_grad) {
      const Pack minus_log_q = log_sum - q.offset * scaling.scale;
      const Pack finite = where(minus_log_q == kInfinity, 0.0f, minus_log_q);
      const Pack by_mass = where(t.mass == 0.0f, finite, minus_log_q);
      row.set_targets_grad(cursor, by_mass * t.derivative * cotangent);
    }
  }
  const float loss = (major + minor) * log_sum -
      scaling.scale * row.reduce(offsets) + z_loss.value;
  row.set_result(counted ? loss : 0.0f);
}
