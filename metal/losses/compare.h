// How two models differ on one row. The reference is the targets, whose softmax
// is p. The inputs' softmax is q. There is no gradient.
template <typename Row>
INLINE void compare(thread Row& row) {
  const Label label = row.label();
  row.ignore_unless(label.counted);

  auto of_inputs = row.softmax_reducer(kInputs);
  auto of_targets = row.softmax_reducer(kTargets);
  ArgMax inputs_best;
  ArgMax targets_best;
  FOR_PACKS(cursor, row.pass()) {
    const Pack x = row.inputs(cursor);
    const Pack t = row.targets(cursor);
    of_inputs.add(cursor, x);
    of_targets.add(cursor, t);
    inputs_best.add(x, row.class_indices(cursor));
    targets_best.add(t, row.class_indices(cursor));
  }
  const auto q = row.softmax(of_inputs);
  const auto p = row.softmax(of_targets);
  const auto pair = pair_of(q, p);

  float results[kComparisonColumns];
  results[kInputsLogProb] =
      q.log_prob(row.logit_of(label, kInputs).capped) * label.weight;
  results[kTargetsLogProb] =
      p.log_prob(row.logit_of(label, kTargets).capped) * label.weight;
  results[kInputsPrediction] = prediction(q, row.reduce(inputs_best));
  results[kTargetsPrediction] = prediction(p, row.reduce(targets_best));

  Sum forward;
  Sum reverse;
  Sum distance;
  FOR_PACKS(cursor, row.pass()) {
    const PairPack c = pair.at(row, cursor);
    forward.add(pair.kl_sum(c));
    reverse.add(-weigh(c.q * pair.unit, c.log_ratio) - c.excess * pair.unit);
    distance.add(abs(c.excess));
  }
  results[kForwardKl] = at_least_zero(row.reduce(forward));
  results[kReverseKl] = at_least_zero(row.reduce(reverse));
  results[kTotalVariation] = 0.5f * row.reduce(distance) * pair.unit;

  UNROLL for (int column = 0; column < kComparisonColumns; ++column) {
    const float ignored = column >= kInputsPrediction ? -1.0f : 0.0f;
    row.set_result(label.counted ? results[column] : ignored, column);
  }
}
