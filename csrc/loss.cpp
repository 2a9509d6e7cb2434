#include "csrc/loss.h"

#include "csrc/formulas/formulas.h"
#include "csrc/primitive.h"

namespace mlx_losses {
namespace {

struct Entry {
  const char* name;
  Formula* formula;
  std::optional<Form> kernel;
};

#define WITH_KERNEL(name, form) {#name, plain::name, form},
#define WITHOUT_KERNEL(name) {#name, plain::name, std::nullopt}

constexpr Entry kLosses[] = {
    WITHOUT_KERNEL(kl_mixed_elementwise),
    WITHOUT_KERNEL(kl_logits_elementwise),
    WITHOUT_KERNEL(js_logits_elementwise),
    WITHOUT_KERNEL(js_given),
    WITHOUT_KERNEL(js_given_elementwise),
    FOR_EACH_KERNEL(WITH_KERNEL)};

const Entry& find(std::string_view name) {
  for (const Entry& entry : kLosses) {
    if (entry.name == name) {
      return entry;
    }
  }
  throw std::logic_error("There is no loss called " + std::string(name) + ".");
}

} // namespace

mx::array Loss::in_plain_ops(const Arrays& operands, mx::Stream stream) const {
  const plain::Rows rows(operands, options, stream);
  const plain::Tensor losses = formula(rows);
  return (rows.ignored ? where(*rows.ignored, 0, losses) : losses).array;
}

mx::array apply(
    std::string_view name,
    Arrays operands,
    const Options& options,
    bool plain,
    mx::Stream stream) {
  const Entry& entry = find(name);
  Loss loss{entry.name, entry.kernel.value_or(kRows), entry.formula, options};
  if (loss.form == kElements) {
    loss.options.row_axes = 0;
  }
  // Labels, class weights and masks may descend from what is differentiated, as
  // through an argmax.
  const size_t differentiable = takes_labels(loss.form) ? 1 : 2;
  for (size_t i = differentiable; i < operands.size(); ++i) {
    operands[i] = mx::stop_gradient(operands[i], stream);
  }
  const bool fits_kernel = entry.kernel &&
      (loss.form == kElements || options.row_axes > 0) &&
      operands[kInputs].dtype() != mx::float64 &&
      operands[kTargets].dtype() != mx::float64;
  if (plain || !fits_kernel) {
    return loss.in_plain_ops(operands, stream);
  }
  if (operands.size() > kWeights) {
    operands.back() = mx::astype(operands.back(), mx::float32, stream);
  }
  return FusedLoss::make(loss, std::move(operands), {}, stream)[0];
}

} // namespace mlx_losses
