// A row's log-probability of its label, entropy, log-sum-exp and arg-max, from
// one sweep. A second gives the gradient for the first three's cotangents.
template <typename Row>
INLINE void token_stats(thread Row& row) {
  Label label = row.label();
  const Scaling scaling = row.scaling_of(kOfInputs);

  auto exps = row.exps_and_moment_of(kOfInputs);
  ArgMax best;
  for (Step step = row.sweep(label.counted); step.more(); step.next()) {
    const Pack logits = row.inputs(step);
    label.pick(step, exps.add(step, logits));
    best.add(logits, row.class_numbers(step));
  }
  const auto softmax = row.softmax(exps);
  const float own_offset = row.total(label.picked) - softmax.peak;
  const float mean_offset = softmax.moment / softmax.sum();
  const float prediction = row.total(best).number;

  const float log_sum = softmax.log_sum();
  const float stats[kColumns] = {
      (scaling.gain * own_offset - log_sum) * label.weight,
      log_sum - scaling.gain * mean_offset,
      softmax.logsumexp(),
      log_sum == log_sum ? prediction : -1.0f};
  UNROLL for (int stat = 0; stat < kColumns; ++stat) {
    const float ignored = stat == kPrediction ? -1.0f : 0.0f;
    row.set_loss(label.counted ? stats[stat] : ignored, stat, kColumns);
  }

  // By scores, the gradients are one_hot - q, q * (mean score - score), and q.
  const float by_log_prob = row.cotangent(kLogProb, kColumns);
  const float by_offset = row.cotangent(kEntropy, kColumns) * scaling.gain;
  const float by_logsumexp = row.cotangent(kLogSumExp, kColumns);
  const float scale = scaling.steepness() * label.weight / softmax.sum();
  const float own = scaling.exp_of(own_offset);
  const float own_grad = scale *
      (weigh(own, by_logsumexp + by_offset * (mean_offset - own_offset)) +
       by_log_prob * softmax.complement(own) * softmax.sum());

  for (Step step = row.sweep(row.wants_grad()); step.more(); step.next()) {
    if (!label.counted) {
      row.set_inputs_grad(step, filled(0.0f));
      continue;
    }
    const Classes q = softmax.at(step, row.inputs(step));
    const Pack pull =
        (mean_offset - q.offset) * by_offset + (by_logsumexp - by_log_prob);
    const Pack grad = label.put(step, weigh(q.exps, pull) * scale, own_grad);
    row.set_inputs_grad(step, scaling.unsquash(grad, q.slope));
  }
}
