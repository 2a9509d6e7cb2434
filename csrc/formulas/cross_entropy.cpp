#include <cmath>

#include "csrc/formulas/formulas.h"

namespace mlx_losses::plain {
namespace {

// metal/cross_entropy.h gives the definition.
Tensor of_probabilities(const Rows& rows, const Tensor& logits, Tensor mass) {
  const Options& options = rows.options;
  const Softmax q = softmax(rows, logits, options.inputs);
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    mass = mass * (1 - smoothing) + smoothing / rows.classes();
  }
  if (rows.class_weights) {
    mass = mass * *rows.class_weights;
  }
  // A zero target keeps the formula's gradient where that is finite.
  const Tensor masked = mass == 0 && q.log_probs == -INFINITY;
  const Tensor loss = rows.total(mass * -where(masked, 0, q.log_probs));
  return options.z_loss > 0 ? loss + options.z_loss * q.logsumexp * q.logsumexp
                            : loss;
}

} // namespace

Tensor cross_entropy(const Rows& rows) {
  const Labelled labelled(rows);
  const Tensor one_hot = labelled.is_label.as(rows.inputs.array.dtype());
  const Tensor loss = of_probabilities(rows, labelled.logits, one_hot);
  return where(labelled.ignored, 0, loss * labelled.validity);
}

Tensor soft_cross_entropy(const Rows& rows) {
  return of_probabilities(rows, rows.inputs, rows.targets);
}

} // namespace mlx_losses::plain
