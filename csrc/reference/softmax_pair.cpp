#include "csrc/reference/softmax_pair.h"

#include <cmath>

namespace mlx_losses::reference {

Pair pair_of(const Rows& rows, const Softmax& q, const Softmax& p) {
  const Tensor log_ratio_of_sums =
      rows.spread(log_ratio(q.sum_without_max, p.sum_without_max, 1));
  return {p.probs, q.probs, (p.shifted - q.shifted) + log_ratio_of_sums};
}

Tensor anchored_terms(
    const Rows& rows,
    const Softmax& p,
    const Tensor& gap,
    const Tensor& x,
    double scale) {
  if (x.array.size() == 0) { // MLX takes no maximum of an empty array.
    return weigh(p.probs, gap);
  }
  const Tensor anchor = rows.largest(where(p.shifted == 0, x, -INFINITY));
  const Tensor anchored =
      constant(p.shifted - (x - rows.column(anchor)) * scale);
  const Tensor is_usable = is_finite(gap) && is_finite(anchored);
  const Tensor moving = where(is_usable, gap, 0);
  // The changes of p add up to 0, so their factors may all lack a constant.
  return weigh(where(is_usable, constant(p.probs), p.probs), gap) +
      (p.probs - constant(p.probs)) *
      (where(is_usable, anchored, 0) + (moving - constant(moving)));
}

Tensor kl_of(const Rows& rows, const Pair& pair) {
  return kl_of(rows, pair, weigh(pair.p, pair.gap));
}

Tensor kl_of(const Rows& rows, const Pair& pair, const Tensor& terms) {
  const auto& [p, q, gap] = pair;
  // As in the kernel, each term takes its q - p, which add up to 0. Between
  // close distributions the gradients are then no difference of large sums.
  const Tensor close = abs(gap) < 1;
  const Tensor excess = where(close, p * expm1(-where(close, gap, 0)), q - p);
  return at_least_zero(rows.total(terms + excess));
}

Tensor at_least_zero(const Tensor& loss) {
  return loss - constant(minimum(loss, 0));
}

} // namespace mlx_losses::reference
