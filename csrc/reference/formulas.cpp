#include "csrc/reference/formulas.h"

namespace mlx_losses::reference {

mx::array
apply(const LossCall& call, const Arrays& operands, mx::Stream stream) {
#define FORMULA(name, ...) name,
  constexpr Tensor (*kFormulas[])(const Rows&) = {FOR_EACH_LOSS(FORMULA)};
#undef FORMULA
  const Rows rows(call, operands, stream);
  const Tensor results = kFormulas[&call.loss - all_losses().data()](rows);
  const bool needs_mask = rows.has(kMask) && call.loss.columns != kListed;
  return (needs_mask ? where(rows[kMask], results, 0) : results).array;
}

} // namespace mlx_losses::reference
