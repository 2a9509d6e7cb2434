#include "csrc/gpu/source.h"

#include "csrc/params.h"
#include "embedded_sources.h"

namespace mlx_losses::gpu {
namespace {

namespace mx = mlx::core;

std::string type_name(mx::Dtype dtype) {
  switch (dtype) {
    case mx::float16:
      return "float16";
    case mx::bfloat16:
      return "bfloat16";
    case mx::int64:
      return "int64";
    default:
      return "float32";
  }
}

std::string definitions(const Variant& variant) {
  return "#define LOSS_KERNEL " + variant.kernel +
      "\n#define LOSS_INPUT loss_" + type_name(variant.input_type) +
      "\n#define LOSS_TARGET loss_" + type_name(variant.target_type) + "\n";
}

} // namespace

std::string Variant::name() const {
  return "mlx_losses_" + kernel + "_" + type_name(input_type) + "_" +
      type_name(target_type);
}

std::string Variant::metal_source() const {
  return definitions(*this) + embedded::metal_program;
}

std::string Variant::cuda_header() const {
  return definitions(*this) + embedded::cuda_program;
}

// In the order of `Slot`.
std::vector<std::string> Variant::cuda_arguments() {
  return {
      "inputs",
      "targets",
      "cotangent",
      "loss",
      "inputs_grad",
      "targets_grad",
      "partials",
      "params"};
}

std::string Variant::cuda_body() {
  return embedded::cuda_entry;
}

std::vector<Variant> all_variants() {
  const std::vector<mx::Dtype> floats{mx::float32, mx::float16, mx::bfloat16};
  std::vector<Variant> variants;
  auto add = [&](const char* kernel, Targets targets) {
    for (mx::Dtype input : floats) {
      for (mx::Dtype target :
           targets == kLabels ? std::vector{mx::int64} : floats) {
        variants.push_back({kernel, input, target});
      }
    }
  };
#define ADD(kernel, targets) add(#kernel, targets);
  FOR_EACH_KERNEL(ADD)
  return variants;
}

} // namespace mlx_losses::gpu
