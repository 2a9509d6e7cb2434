#include "csrc/reference/softmax.h"

#include <cmath>

namespace mlx_losses::reference {

Tensor softcap(const Tensor& x, const LogitScaling& scaling) {
  if (scaling.softcap == 0) {
    return x;
  }
  const Tensor masked = x == -INFINITY;
  const Tensor u = where(masked, 0, x) * scaling.tanh_scale();
  // MLX's derivative, 1 - tanh^2, cancels where tanh saturates. So the value
  // comes from tanh, and the derivative from this form.
  const Tensor sign = where(u < 0, -1, u.number(1));
  const Tensor e = exp(-2 * sign * u);
  const Tensor moving = -2 * sign * (e / (e + 1));
  return where(
      masked,
      scaling.caps_infinity ? -1 : -INFINITY,
      constant(tanh(u)) + (moving - constant(moving)));
}

Softmax
softmax(const Rows& rows, const Tensor& logits, const LogitScaling& scaling) {
  if (logits.array.size() == 0) { // MLX takes no maximum of an empty array.
    const Tensor none = rows.total(logits);
    return {logits, logits, none, logits, logits, none, none, none};
  }
  const Tensor x = softcap(logits, scaling);
  const Tensor row_max = rows.largest(x);
  const Tensor offset = x - rows.column(row_max);
  const Tensor z = scaling.scale() == 1 ? offset : offset * scaling.scale();

  // Where the max holds over half the probability, its own terms are made
  // constants. Its gradient then comes out as minus the sum of the others',
  // with no `p - 1` to round away. Elsewhere that sum would only gather errors.
  const Tensor confident = rows.total(exp(z)) < 2;
  const Tensor is_max = z == 0 && rows.column(confident);
  const Tensor at_max = rows.total(where(is_max, z, 0));
  const Tensor shifted = where(is_max, 0, z - rows.spread(at_max));
  const Tensor exps = exp(shifted);
  const Tensor others =
      rows.total(where(is_max, 0, exps)) - where(confident, 0, z.number(1));
  return {
      x,
      shifted,
      others,
      exps / rows.spread(others + 1),
      shifted - rows.spread(log1p(others)),
      row_max,
      at_max + log1p(others),
      row_max * scaling.scale() + at_max + log1p(others)};
}

} // namespace mlx_losses::reference
