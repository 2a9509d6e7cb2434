// metal/losses/log_probs.h gives the definition.

#include <cmath>

#include "csrc/reference/formulas.h"
#include "csrc/reference/softmax.h"

namespace mlx_losses::reference {

Tensor log_probs(const Rows& rows) {
  const Tensor &x = rows[kInputs], &classes = rows[kTopIndices];
  const Softmax q = softmax(rows, x, rows.options.inputs_scaling);
  Tensor is_used = -1 < classes;
  if (rows.has(kMask)) {
    is_used = is_used && rows.column(rows[kMask]);
  }
  const Tensor in_range = classes < count(x, 1, mx::int32);
  const Tensor places = constant(where(is_used && in_range, classes, 0));
  const Tensor own = x.with(
      mx::take_along_axis(q.log_probs.array, places.array, -1, x.stream));
  return where(is_used, own, 0) * where(is_used && !in_range, NAN, x.number(1));
}

} // namespace mlx_losses::reference
