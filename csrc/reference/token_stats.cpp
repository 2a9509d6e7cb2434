// What each row says about its label: for one model, and for two.

#include "csrc/reference/formulas.h"
#include "csrc/reference/softmax_pair.h"

namespace mlx_losses::reference {
namespace {

Tensor log_prob(const Rows& rows, const Labelled& labelled, const Softmax& q) {
  return rows.total(where(labelled.is_label, q.log_probs, 0)) *
      labelled.validity;
}

// Returns the arg-max, or -1 for a row that is ignored or has no softmax.
Tensor prediction(const Rows& rows, const Tensor& x, const Softmax& q) {
  if (x.array.size() == 0) { // MLX takes no maximum of an empty array.
    return constant(rows.total(x));
  }
  const Tensor best =
      x.with(mx::argmax(constant(x).array, -1, false, x.stream));
  const Tensor predicts =
      -1 < rows[kLabels] && q.sum_without_max == q.sum_without_max;
  return constant(where(predicts, best.as(x.array.dtype()), -1));
}

} // namespace

Tensor token_stats(const Rows& rows) {
  const Labelled labelled(rows);
  const Softmax q = softmax(rows, labelled.logits, rows.options.inputs_scaling);
  std::vector<Tensor> stats{
      log_prob(rows, labelled, q),
      log1p(q.sum_without_max) - rows.total(weigh(q.probs, q.shifted)),
      q.logsumexp};
  for (Tensor& stat : stats) {
    stat = where(labelled.ignored, 0, stat);
  }
  stats.push_back(prediction(rows, labelled.logits, q));
  return rows.join_columns(stats);
}

Tensor compare(const Rows& rows) {
  const Labelled labelled(rows);
  const Tensor &x = rows[kInputs], &t = rows[kTargets];
  const Softmax q = softmax(rows, x, rows.options.inputs_scaling);
  const Softmax p = softmax(rows, t, rows.options.targets_scaling);
  std::vector<Tensor> columns{
      kl_of(rows, pair_of(rows, q, p)),
      kl_of(rows, pair_of(rows, p, q)),
      rows.total(abs(q.probs - p.probs)) / 2,
      log_prob(rows, labelled, q),
      log_prob(rows, labelled, p)};
  for (Tensor& column : columns) {
    column = where(labelled.ignored, 0, column);
  }
  columns.push_back(prediction(rows, x, q));
  columns.push_back(prediction(rows, t, p));
  return rows.join_columns(columns);
}

} // namespace mlx_losses::reference
