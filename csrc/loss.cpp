#include "csrc/loss.h"

#include "csrc/formulas/formulas.h"
#include "csrc/params.h"
#include "csrc/primitive.h"
#include "mlx/ops.h"

namespace mlx_losses {
namespace {

struct Entry {
  const char* name;
  Formula* formula;
  std::optional<Targets> kernel;
};

#define WITH_KERNEL(name, targets) {#name, plain::name, targets},

constexpr Entry kLosses[] = {
    {"soft_cross_entropy", plain::soft_cross_entropy, std::nullopt},
    {"kl_logits_elementwise", plain::kl_logits_elementwise, std::nullopt},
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

mx::array apply(
    std::string_view name,
    const mx::array& inputs,
    mx::array targets,
    const Options& options,
    bool plain,
    mx::Stream stream) {
  const Entry& entry = find(name);
  Loss loss{entry.name, entry.formula, options};
  if (entry.kernel == kElements) {
    loss.options.row_axes = 0;
  } else if (entry.kernel == kLabels) {
    // Labels may descend from what is differentiated, as through an argmax.
    targets = mx::stop_gradient(targets, stream);
  }
  const bool fits_kernel = entry.kernel &&
      (entry.kernel == kElements || options.row_axes > 0) &&
      inputs.dtype() != mx::float64 && targets.dtype() != mx::float64;
  if (plain || !fits_kernel) {
    return loss.formula(inputs, targets, loss.options, stream);
  }
  return FusedLoss::make(loss, {inputs, targets}, {}, stream)[0];
}

} // namespace mlx_losses
