#include "csrc/backend/variant.h"

#include "embedded_sources.h"

namespace mlx_losses::gpu {
namespace {

std::string type_name(mx::Dtype dtype) {
  return dtype == mx::float16 ? "float16"
      : dtype == mx::bfloat16 ? "bfloat16"
                              : "float32";
}

std::string definitions(const Variant& variant) {
  const mx::Dtype target = variant.target_type.value_or(variant.input_type);
  return "#define LOSS_KERNEL " + variant.kernel +
      "\n#define LOSS_INPUT loss_" + type_name(variant.input_type) +
      "\n#define LOSS_TARGET loss_" + type_name(target) +
      "\n#define LOSS_BATCH " + std::to_string(variant.batch()) +
      "\n#define LOSS_FAST_PATH " +
      (variant.is_fast_path ? "true\n" : "false\n");
}

std::string metal_arguments() {
  auto at = [](int index) {
    return " [[buffer(" + std::to_string(index) + ")]]";
  };
  std::string text;
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    text += std::string("device char* ") + kBuffers[buffer].name + at(buffer) +
        ",\n    ";
  }
  return text + "const constant losses::Params& params" + at(kBufferCount);
}

} // namespace

Variant Variant::of(const Launch& launch) {
  const Params& params = launch.params;
  return {
      launch.kernel,
      launch.input_type,
      launch.target_type,
      params.label_smoothing == 0 && !has_softcap(params) &&
          params.stages == 1};
}

std::string Variant::name() const {
  std::string name = "mlx_losses_" + kernel + "_" + type_name(input_type);
  if (target_type) {
    name.append("_").append(type_name(*target_type));
  }
  return is_fast_path ? name + "_fast" : name;
}

int Variant::batch() const {
  constexpr int kLoadsInFlight = 4;
  // A pack takes a 16-byte load for each two bytes of an element.
  const int bytes = input_type.size() + (target_type ? target_type->size() : 0);
  return kLoadsInFlight / (bytes / 2);
}

int Variant::cuda_thread_limit() const {
  // These leave a thread 64, 168 and 128 registers.
  return is_fast_path && kernel == "cross_entropy"               ? 1024
      : kernel == "js_logits" || kernel == "kl_logits_and_probs" ? 384
                                                                 : 512;
}

std::string Variant::metal_source() const {
  const std::string_view marker = "BUFFERS_AND_PARAMS";
  std::string source = definitions(*this) + embedded::metal_program;
  return source.replace(source.find(marker), marker.size(), metal_arguments());
}

std::string Variant::cuda_header() const {
  return definitions(*this) + "#define LOSS_THREADS " +
      std::to_string(cuda_thread_limit()) + "\n" + embedded::cuda_program;
}

std::vector<std::string> Variant::cuda_inputs() {
  std::vector<std::string> names;
  for (const BufferInfo& buffer : kBuffers) {
    names.push_back(buffer.name);
  }
  names.insert(names.end(), {"head", "tail"});
  return names;
}

std::vector<std::string> Variant::cuda_outputs() {
  std::vector<std::string> names;
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    if (is_written(buffer)) {
      names.push_back(std::string("new_") + kBuffers[buffer].name);
    }
  }
  return names;
}

std::string Variant::cuda_body() {
  return embedded::cuda_entry;
}

std::vector<Variant> all_variants() {
  using Types = std::vector<std::optional<mx::Dtype>>;
  const Types floats{mx::float32, mx::float16, mx::bfloat16}, none(1);
  const Types only_float32{mx::float32};
  std::vector<Variant> variants;
  for (const Loss& loss : all_losses()) {
    const Types& inputs = loss.is_lattice ? only_float32 : floats;
    for (auto input : loss.has_kernel ? inputs : Types()) {
      for (auto target : loss.takes(kTargets) ? floats : none) {
        variants.push_back({loss.name, *input, target, false});
        variants.push_back({loss.name, *input, target, true});
      }
    }
  }
  return variants;
}

} // namespace mlx_losses::gpu
