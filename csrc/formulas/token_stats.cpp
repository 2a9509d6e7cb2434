#include "csrc/formulas/formulas.h"

namespace mlx_losses::plain {
namespace {

Tensor arg_max(const Rows& rows, const Tensor& x) {
  if (x.array.size() == 0) { // MLX takes no maximum of an empty array.
    return rows.total(x);
  }
  return x.with(mx::argmax(constant(x).array, -1, false, x.stream))
      .as(x.array.dtype());
}

} // namespace

Tensor token_stats(const Rows& rows) {
  const Labelled labelled(rows);
  const Softmax q = softmax(rows, labelled.logits, rows.options.inputs);
  const Tensor differentiable[] = {
      rows.total(where(labelled.is_label, q.log_probs, 0)) * labelled.validity,
      log1p(q.rest) - rows.total(weigh(q.probs, q.shifted)),
      q.logsumexp};
  const Tensor predicts = !labelled.ignored && q.rest == q.rest;
  const Tensor prediction = where(predicts, arg_max(rows, labelled.logits), -1);

  Tensor stats = rows.column(constant(prediction));
  for (Stat stat : {kLogProb, kEntropy, kLogSumExp}) {
    const Tensor value = where(labelled.ignored, 0, differentiable[stat]);
    stats = rows.with_column(stats, stat, value);
  }
  return stats;
}

} // namespace mlx_losses::plain
