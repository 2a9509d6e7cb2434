#include "csrc/reference/formulas.h"
#include "csrc/reference/softmax.h"

namespace mlx_losses::reference {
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
  const Softmax q = softmax(rows, labelled.logits, rows.options.inputs_scaling);
  std::vector<Tensor> stats{
      rows.total(where(labelled.is_label, q.log_probs, 0)) * labelled.validity,
      log1p(q.sum_without_max) - rows.total(weigh(q.probs, q.shifted)),
      q.logsumexp};
  for (Tensor& stat : stats) {
    stat = where(labelled.ignored, 0, stat);
  }
  const Tensor predicts =
      !labelled.ignored && q.sum_without_max == q.sum_without_max;
  stats.push_back(
      constant(where(predicts, arg_max(rows, labelled.logits), -1)));
  return rows.join_columns(stats);
}

} // namespace mlx_losses::reference
