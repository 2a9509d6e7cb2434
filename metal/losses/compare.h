// How two models differ on one row. The reference is the targets, whose softmax
// is p. The inputs' softmax is q. There is no gradient.
template <typename Row>
INLINE void compare(thread Row& row) {
  Label inputs_label = row.label();
  Label targets_label = inputs_label;
  const bool counted = inputs_label.counted;

  auto of_inputs = row.softmax_reducer(kInputs);
  auto of_targets = row.softmax_reducer(kTargets);
  ArgMax inputs_best;
  ArgMax targets_best;
  for (Cursor cursor = row.pass(counted); cursor.more(); cursor.next()) {
    const Pack x = row.inputs(cursor);
    const Pack t = row.targets(cursor);
    inputs_label.pick(cursor, of_inputs.add(cursor, x));
    targets_label.pick(cursor, of_targets.add(cursor, t));
    inputs_best.add(x, row.class_indices(cursor));
    targets_best.add(t, row.class_indices(cursor));
  }
  const auto q = row.softmax(of_inputs);
  const auto p = row.softmax(of_targets);
  const auto pair = pair_of(q, p);

  float results[kComparisonColumns];
  results[kInputsLogProb] =
      q.log_prob(row.reduce(inputs_label.picked)) * inputs_label.weight;
  results[kTargetsLogProb] =
      p.log_prob(row.reduce(targets_label.picked)) * inputs_label.weight;
  results[kInputsPrediction] = prediction(q, row.reduce(inputs_best));
  results[kTargetsPrediction] = prediction(p, row.reduce(targets_best));

  Sum forward;
  Sum reverse;
  Sum distance;
  for (Cursor cursor = row.pass(counted); cursor.more(); cursor.next()) {
    const PairPack c = pair.at(row, cursor);
    forward.add(c.kl_terms());
    reverse.add(-weigh(c.q, c.log_ratio) - c.excess);
    distance.add(abs(c.excess));
  }
  results[kForwardKl] = at_least_zero(row.reduce(forward));
  results[kReverseKl] = at_least_zero(row.reduce(reverse));
  results[kTotalVariation] = 0.5f * row.reduce(distance);

  UNROLL for (int column = 0; column < kComparisonColumns; ++column) {
    const float ignored = column >= kInputsPrediction ? -1.0f : 0.0f;
    row.set_result(counted ? results[column] : ignored, column);
  }
}
