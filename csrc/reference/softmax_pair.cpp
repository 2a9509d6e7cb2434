#include "csrc/reference/softmax_pair.h"

namespace mlx_losses::reference {

Pair pair_of(const Rows& rows, const Softmax& q, const Softmax& p) {
  const Tensor log_ratio_of_sums =
      rows.spread(log_ratio(q.sum_without_max, p.sum_without_max, 1));
  return {p.probs, q.probs, (p.shifted - q.shifted) + log_ratio_of_sums};
}

Tensor kl_of(const Rows& rows, const Pair& pair) {
  const auto& [p, q, gap] = pair;
  // As in the kernel, each term takes its q - p, which add up to 0. Between
  // close distributions the gradients are then no difference of large sums.
  const Tensor close = abs(gap) < 1;
  const Tensor excess = where(close, p * expm1(-where(close, gap, 0)), q - p);
  return at_least_zero(rows.total(weigh(p, gap) + excess));
}

Tensor at_least_zero(const Tensor& loss) {
  return loss - constant(minimum(loss, 0));
}

} // namespace mlx_losses::reference
