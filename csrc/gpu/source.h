// The text of a GPU kernel, which the device compiles at first use.
#pragma once

#include <string>
#include <vector>

#include "mlx/dtype.h"

namespace mlx_losses::gpu {

struct Variant {
  std::string kernel;
  mlx::core::Dtype input_type;
  mlx::core::Dtype target_type;

  // An identifier that no other variant has.
  std::string name() const;

  // A whole library, whose one kernel is `run_loss`.
  std::string metal_source() const;

  // What precedes the CUDA kernel's signature, its arguments, and its body.
  std::string cuda_header() const;
  static std::vector<std::string> cuda_arguments();
  static std::string cuda_body();
};

// Every variant that a launch can ask for.
std::vector<Variant> all_variants();

} // namespace mlx_losses::gpu
