#include <cmath>

#include "csrc/formulas/formulas.h"

namespace mlx_losses::plain {
namespace {

// metal/cross_entropy.h gives the definitions.
Tensor mass_of(const Rows& rows, Tensor targets) {
  if (const double smoothing = rows.options.label_smoothing; smoothing > 0) {
    targets = targets * (1 - smoothing) +
        smoothing / rows.options.slices / rows.classes();
  }
  return rows.class_weights ? targets * *rows.class_weights : targets;
}

Tensor loss_of(const Rows& rows, const Softmax& q, const Tensor& mass) {
  // A zero target keeps the formula's gradient where that is finite.
  const Tensor masked = mass == 0 && q.log_probs == -INFINITY;
  const Tensor loss = rows.total(mass * -where(masked, 0, q.log_probs));
  const double z_loss = rows.options.z_loss;
  return z_loss > 0 ? loss + z_loss * q.logsumexp * q.logsumexp : loss;
}

} // namespace

Tensor cross_entropy(const Rows& rows) {
  const Labelled labelled(rows);
  const Tensor one_hot = labelled.is_label.as(rows.inputs.array.dtype());
  const Softmax q = softmax(rows, labelled.logits, rows.options.inputs);
  const Tensor loss = loss_of(rows, q, mass_of(rows, one_hot));
  return where(labelled.ignored, 0, loss * labelled.validity);
}

Tensor cross_entropy_slice(const Rows& rows) {
  const Labelled labelled(rows);
  const Tensor mass =
      mass_of(rows, labelled.is_label.as(rows.inputs.array.dtype()));
  // A slice with no finite logit has no softmax. Mass that strays into it costs
  // minus its scores, which are -inf.
  const Tensor& x = labelled.logits;
  const Tensor finite = (!(x == -INFINITY)).as(x.array.dtype());
  const Tensor empty = rows.total(finite) == 0;
  const Softmax q =
      softmax(rows, where(rows.column(empty), 0, x), rows.options.inputs);
  const Tensor stray = where(rows.column(empty), mass, 0);
  const Tensor strayed = rows.total(weigh(
      stray,
      rows.options.inputs.cap > 0 ? constant(x)
                                  : x * rows.options.inputs.gain()));
  const Tensor results[] = {
      loss_of(rows, q, mass - stray) - strayed,
      where(empty, 0, q.log_sum),
      where(empty, -INFINITY, q.top),
      rows.total(mass)};
  Tensor columns = results[0].number(0);
  for (int column = 0; column < kColumns; ++column) {
    columns = rows.with_column(
        columns, column, where(labelled.ignored, 0, results[column]));
  }
  return columns;
}

Tensor soft_cross_entropy(const Rows& rows) {
  const Softmax q = softmax(rows, rows.inputs, rows.options.inputs);
  return loss_of(rows, q, mass_of(rows, rows.targets));
}

} // namespace mlx_losses::plain
