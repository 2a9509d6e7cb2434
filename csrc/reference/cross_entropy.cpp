// Cross-entropy. metal/losses/cross_entropy.h gives the definitions.

#include <cmath>

#include "csrc/reference/formulas.h"
#include "csrc/reference/softmax.h"

namespace mlx_losses::reference {
namespace {

Tensor mass_of(const Rows& rows, Tensor targets) {
  targets = targets.as(rows[kInputs].array.dtype());
  if (const double smoothing = rows.options.label_smoothing; smoothing > 0) {
    targets = targets * (1 - smoothing) +
        smoothing / rows.options.shards / rows.classes();
  }
  return rows.has(kClassWeights) ? targets * rows[kClassWeights] : targets;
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
  const Softmax q = softmax(rows, labelled.logits, rows.options.inputs_scaling);
  const Tensor loss = loss_of(rows, q, mass_of(rows, labelled.is_label));
  return where(labelled.ignored, 0, loss * labelled.validity);
}

Tensor cross_entropy_shard(const Rows& rows) {
  const Labelled labelled(rows);
  const LogitScaling& scaling = rows.options.inputs_scaling;
  const Tensor mass = mass_of(rows, labelled.is_label);
  // A shard with no finite logit has no softmax. Mass that strays into it costs
  // minus its scores, which are -inf.
  const Tensor& x = labelled.logits;
  const Tensor finite = (!(x == -INFINITY)).as(x.array.dtype());
  const Tensor empty = rows.total(finite) == 0;
  const Softmax q = softmax(rows, where(rows.column(empty), 0, x), scaling);
  const Tensor stray = where(rows.column(empty), mass, 0);
  const Tensor stray_scores = rows.total(
      weigh(stray, scaling.softcap > 0 ? constant(x) : x * scaling.scale()));
  std::vector<Tensor> columns{
      loss_of(rows, q, mass - stray) - stray_scores,
      where(empty, 0, q.log_sum),
      where(empty, -INFINITY, q.row_max),
      rows.total(mass)};
  for (Tensor& column : columns) {
    column = where(labelled.ignored, 0, column);
  }
  return rows.join_columns(columns);
}

Tensor soft_cross_entropy(const Rows& rows) {
  const Softmax q = softmax(rows, rows[kInputs], rows.options.inputs_scaling);
  return loss_of(rows, q, mass_of(rows, rows[kTargets]));
}

} // namespace mlx_losses::reference
