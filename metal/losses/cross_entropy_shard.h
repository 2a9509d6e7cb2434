// Cross-entropy over one rank's shard of the classes, as if that were all of
// them. The ranks then combine the columns of `ShardColumn` into the whole
// loss. A label past the shard's end belongs to another rank.
template <typename Row>
INLINE void cross_entropy_shard(thread Row& row) {
  Label label = row.label();
  if (label.is_past_the_end) {
    label.weight = 0.0f;
  }

  auto reducer = row.softmax_reducer(kInputs);
  Sum other_weights;
  ArgMax best; // The softmax's own max may lie a little below the true one.
  for (Cursor cursor = row.pass(label.counted); cursor.more(); cursor.next()) {
    const Pack capped = reducer.add(cursor, row.inputs(cursor));
    gather_target(row, cursor, capped, label, other_weights);
    best.add(capped, capped);
  }
  // A shard may hold only -inf, as long as another has a finite logit.
  Softmax softmax = row.reduce(reducer);
  const bool is_empty = softmax.row_max == -kInfinity;
  softmax.allow_empty();
  const float true_max = row.reduce(best).value;

  const LossAndMass own = finish_cross_entropy(
      row, softmax, label, other_weights, row.cotangent(kShardLogSum));
  const float rise =
      is_empty ? 0.0f : softmax.scaling.scale * (true_max - softmax.row_max);
  const float results[kShardColumns] = {
      own.loss, softmax.log_sum() - rise, true_max, own.mass};
  UNROLL for (int column = 0; column < kShardColumns; ++column) {
    row.set_result(label.counted ? results[column] : 0.0f, column);
  }
}
