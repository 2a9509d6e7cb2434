// The text of a GPU kernel, which the device compiles at first use.
#pragma once

#include <string>
#include <vector>

#include "csrc/backend/launch.h"

namespace mlx_losses::gpu {

// One compiled form of a kernel.
struct Variant {
  std::string kernel;
  mx::Dtype input_type;
  std::optional<mx::Dtype> target_type;
  bool is_fast_path; // Without softcaps, split rows or label smoothing.

  // The fastest variant that can run this launch.
  static Variant of(const Launch& launch);

  // An identifier that no other variant has.
  std::string name() const;

  // How many packs of each operand a thread loads at once.
  int batch() const;

  // A whole library, whose one kernel is `run_loss`. It takes each buffer at
  // its own number, and then the Params.
  std::string metal_source() const;

  // The most threads of a CUDA block. The compiler fits the registers to it,
  // and should have to spill none.
  int cuda_thread_limit() const;

  // What precedes the CUDA kernel's signature, its arguments, and its body.
  std::string cuda_header() const;
  static std::vector<std::string> cuda_inputs();
  static std::vector<std::string> cuda_outputs();
  static std::string cuda_body();
};

// Every variant that a launch can ask for.
std::vector<Variant> all_variants();

} // namespace mlx_losses::gpu
