#include "csrc/loss.h"

#include "csrc/primitive.h"
#include "mlx/ops.h"

namespace mlx_losses {

mx::array apply(
    const Loss& loss,
    const mx::array& inputs,
    const mx::array& targets,
    bool plain,
    mx::Stream stream) {
  // Labels may descend from what is differentiated, as through an argmax.
  const mx::array given = targets.dtype() == mx::int64 ? mx::stop_gradient(targets, stream) : targets;
  const bool has_kernel = loss.kernel && inputs.dtype() != mx::float64 && targets.dtype() != mx::float64;
  if (plain || !has_kernel) {
    return loss.formula(loss, inputs, given, stream);
  }
  return FusedLoss::make(loss, {inputs, given}, {}, stream)[0];
}

} // namespace mlx_losses
