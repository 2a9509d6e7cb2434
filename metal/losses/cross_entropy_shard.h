// Cross-entropy over one rank's shard of the classes, as if that were all of
// them. The ranks then combine the columns of `ShardColumn` into the whole
// loss. A label past the shard's end belongs to another rank.
template <typename Row>
INLINE void cross_entropy_shard(thread Row& row) {
  Label label = row.label();
  row.ignore_unless(label.counted);
  if (label.is_past_the_end) {
    label.weight = 0.0f;
  }

  auto reducer = row.softmax_reducer(kInputs);
  FOR_PACKS(cursor, row.pass()) {
    reducer.add(cursor, row.inputs(cursor));
  }
  // A shard may hold only -inf, as long as another has a finite logit.
  Softmax softmax = row.reduce(reducer);
  const float shard_max = softmax.row_max; // Exact, from a SoftmaxReducer.
  softmax.allow_empty();

  const LossAndMass own =
      finish_cross_entropy(row, softmax, label, row.cotangent(kShardLogSum));
  const float results[kShardColumns] = {
      own.loss, softmax.log_sum(), shard_max, own.mass};
  UNROLL for (int column = 0; column < kShardColumns; ++column) {
    row.set_result(label.counted ? results[column] : 0.0f, column);
  }
}
