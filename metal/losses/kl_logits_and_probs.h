// KL as in kl_probs.h, where either the inputs or the targets are logits. They
// become log-probabilities as they are read.
template <typename Row>
INLINE void kl_logits_and_probs(thread Row& row) {
  const bool counted = row.apply_mask();
  const bool of_inputs = row.params->inputs_space == kLogits;
  auto reducer = row.softmax_reducer(of_inputs ? kInputs : kTargets);
  // The logarithm of a probability is never huge, and needs no anchor.
  const bool seeks_anchor =
      row.params->targets_grad && row.params->inputs_space == kLogProbs;
  AnchorReducer anchors;
  FOR_PACKS(cursor, row.pass()) {
    const Pack logits = of_inputs ? row.inputs(cursor) : row.targets(cursor);
    reducer.add(cursor, logits);
    if (seeks_anchor) {
      anchors.add(row.inputs(cursor), logits);
    }
  }
  const auto softmax = row.softmax(reducer);
  const float log_sum = softmax.log_sum();
  const float anchor =
      seeks_anchor ? anchors.reduce(row, Scaling{1.0f, 0.0f}) : 0.0f;
  const bool is_anchored = seeks_anchor && needs_anchor(-log_sum - anchor);
  const float cotangent = row.cotangent();

  // Two passes over the same terms: for the sums, then for the gradients.
  Sum sum;
  SoftmaxVjpReducer vjp_sums;
  SoftmaxVjp vjp{0.0f, 0.0f};
  for (int round = 0; round < 2; ++round) {
    const bool needed = round == 0 || row.wants_grad();
    FOR_PACKS(cursor, row.pass(needed)) {
      const Pack x = row.inputs(cursor);
      const Pack t = padded_targets(row, cursor);
      const SoftmaxPack classes = softmax.at(cursor, either(of_inputs, x, t));
      const Pack logs = classes.offset * softmax.scaling.scale - log_sum;
      const KlTerms terms = kl_terms(
          either(of_inputs, logs, x), either(of_inputs, t, logs), row.params);
      // The gradient by log p also has a term p, which a softmax's vjp cancels.
      Pack by_logs = either(of_inputs, -terms.p, terms.value());
      if (is_anchored) {
        const Pack scores = classes.offset * softmax.scaling.scale;
        by_logs = weigh(terms.p, scores - (x - anchor));
      }
      if (round == 0) {
        sum.add(terms.value());
        vjp_sums.add(softmax, classes, by_logs);
        continue;
      }
      Pack by_input = vjp.to_logits(softmax, classes, by_logs, cotangent);
      Pack by_target = by_input;
      if (of_inputs) {
        by_target = terms.by_target() * cotangent;
      } else {
        by_input = terms.by_input() * cotangent;
      }
      if (row.params->inputs_grad) {
        row.set_inputs_grad(cursor, by_input);
      }
      if (row.params->targets_grad) {
        row.set_targets_grad(cursor, by_target);
      }
    }
    if (round == 0) {
      // Logits without a softmax give NaN, even beside targets that are all 0.
      const float loss = row.reduce(sum) + (log_sum - log_sum);
      row.set_result(counted ? loss : 0.0f);
      vjp = row.reduce(vjp_sums);
    }
  }
}
