#include "csrc/gpu/source.h"

#include "embedded_sources.h"

namespace mlx_losses::gpu {
namespace {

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
      "\n#define LOSS_TARGET loss_" + type_name(variant.target_type) +
      "\n#define LOSS_LEAN " + (variant.lean ? "true\n" : "false\n");
}

} // namespace

Variant Variant::of(const Launch& launch) {
  const bool lean = can_be_lean(launch.params);
  return {launch.kernel, launch.input_type, launch.target_type, lean};
}

std::string Variant::name() const {
  return "mlx_losses_" + kernel + "_" + type_name(input_type) + "_" +
      type_name(target_type) + (lean ? "_lean" : "");
}

std::string Variant::metal_source() const {
  return definitions(*this) + embedded::metal_program;
}

std::string Variant::cuda_header() const {
  return definitions(*this) + "#define LOSS_THREADS " +
      std::to_string(cuda_thread_limit()) + "\n" + embedded::cuda_program;
}

// In the order of `Slot`.
std::vector<std::string> Variant::cuda_arguments() {
  return {
      "inputs",
      "targets",
      "weights",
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
  auto add = [&](const char* kernel, Form form) {
    for (mx::Dtype input : floats) {
      for (mx::Dtype target :
           takes_labels(form) ? std::vector{mx::int64} : floats) {
        variants.push_back({kernel, input, target, false});
        variants.push_back({kernel, input, target, true});
      }
    }
  };
#define ADD(kernel, form) add(#kernel, form);
  FOR_EACH_KERNEL(ADD)
  return variants;
}

} // namespace mlx_losses::gpu
