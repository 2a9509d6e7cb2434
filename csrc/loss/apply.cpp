#include "csrc/loss/apply.h"

#include "csrc/loss/primitive.h"
#include "csrc/reference/formulas.h"

namespace mlx_losses {
namespace {

// A kernel would read a missing operand from whatever stands in for it.
void check_operands(
    const Loss& loss,
    const std::map<Buffer, mx::array>& given) {
  auto is_given = [&](Buffer operand) { return given.contains(operand); };
  auto is_taken = [&](const auto& entry) { return loss.takes(entry.first); };
  if (!std::ranges::all_of(loss.needed, is_given) ||
      !std::ranges::all_of(given, is_taken)) {
    throw std::logic_error(
        std::string("These are not the operands of ") + loss.name + ".");
  }
}

// Converts an operand to the type that kernels read it in.
mx::array for_kernel(Buffer operand, const mx::array& x, mx::Stream stream) {
  switch (kBuffers[operand].element) {
    case Element::kFloat:
      return mx::astype(x, mx::float32, stream);
    case Element::kInteger:
      return mx::astype(x, mx::int64, stream);
    case Element::kIndex: // Python has made sure that these fit.
      return x.itemsize() == 4 ? x : mx::astype(x, mx::int32, stream);
    case Element::kBoolean:
      return mx::astype(x, mx::bool_, stream);
    default:
      return x;
  }
}

} // namespace

mx::array apply(
    std::string_view name,
    const std::map<Buffer, mx::array>& operands,
    const Options& options,
    Method method,
    mx::Stream stream) {
  LossCall call{find_loss(name), {}, options, method == Method::kFused};
  check_operands(call.loss, operands);
  Arrays arrays;
  for (const auto& [operand, array] : operands) {
    call.operands.push_back(operand);
    // Even labels may descend from what is differentiated, as through an
    // argmax.
    arrays.push_back(
        operand < call.loss.gradients ? array
                                      : mx::stop_gradient(array, stream));
  }

  const bool fits_kernel = call.loss.has_kernel &&
      (call.loss.columns == kElementwise || options.row_axes > 0) &&
      !reference::is_in_float64(call, arrays);
  if (method == Method::kFormula || !fits_kernel) {
    return reference::apply(call, arrays, stream);
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    arrays[i] = for_kernel(call.operands[i], arrays[i], stream);
  }
  return FusedLoss::make(call, std::move(arrays), {}, stream)[0];
}

} // namespace mlx_losses
