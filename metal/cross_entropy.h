// Cross-entropy of logits and a class label. A negative label is ignored, and
// one past the last class gives NaN.
template <typename Row>
INLINE void cross_entropy(thread Row& row) {
  const int64_t label = row.label();
  const bool counted = label >= 0;
  const int target = row.position_of(label);

  // The target's logit is picked up in passing. Reading it directly would race
  // with the thread that overwrites it with its gradient.
  SoftmaxSum exps;
  Sum picked;
  for (Step step = row.sweep(counted); step.more(); step.next()) {
    const Pack x = row.inputs(step, -kInfinity);
    exps.add(x);
    if (step.holds(target)) {
      picked.add(where(step.slot_of(target), x, 0.0f));
    }
  }
  Softmax softmax = row.total(exps);
  const float shortfall = softmax.peak - row.total(picked);
  if (label >= row.params->classes) {
    softmax.rest = kNaN;
  }

  const float smoothing = row.params->label_smoothing;
  const bool smooths = smoothing > 0.0f;
  const float share = smoothing / float(row.params->classes);

  // cotangent * (softmax - share - (1 - smoothing) * one_hot)
  const float cotangent = row.cotangent();
  const float scale = cotangent / softmax.sum();
  const float own = exp(-shortfall);
  // Near certainty, p - 1 must come from the other classes' share.
  const float target_grad = own > softmax.rest
      ? cotangent * (smoothing - share) - scale * (softmax.rest + (1.0f - own))
      : scale * own - cotangent * ((1.0f - smoothing) + share);

  Sum smoothed;
  const bool needed = row.wants_grad() || (smooths && counted);
  for (Step step = row.sweep(needed); step.more(); step.next()) {
    if (!counted) {
      row.set_inputs_grad(step, filled(0.0f));
      continue;
    }
    const Pack shifted = row.inputs(step, softmax.peak) - softmax.peak;
    if (smooths) {
      smoothed.add(shifted * -share);
    }
    if (row.wants_grad()) {
      Pack grad = exp(shifted) * scale - cotangent * share;
      if (step.holds(target)) {
        grad = where(step.slot_of(target), target_grad, grad);
      }
      row.set_inputs_grad(step, grad);
    }
  }

  float loss = (1.0f - smoothing) * shortfall + softmax.log_sum();
  if (smooths) {
    loss += row.total(smoothed);
  }
  row.set_loss(counted ? loss : 0.0f);
}
