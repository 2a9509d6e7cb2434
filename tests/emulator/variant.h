// Registers the `run_loss` of one Metal library with the emulated GPU.
#pragma once

#include <bit>

#include "tests/emulator/device.h"

#include <metal_stdlib>

namespace emulator {

// Converts to whichever pointer the kernel declares.
struct Argument {
  void* data;

  template <typename T>
  operator T*() const {
    return static_cast<T*>(data);
  }
};

template <auto kEntry, typename KernelParams>
bool add_variant(const char* kernel, Type input, Type target) {
  auto run_thread = [](const Params& params, const Buffers& b, float* scratch, Position at) {
    kEntry(
        Argument{b.inputs.data},
        Argument{b.targets.data},
        b.cotangent,
        b.loss,
        Argument{b.inputs_grad.data},
        Argument{b.targets_grad.data},
        b.partials,
        std::bit_cast<KernelParams>(params),
        scratch,
        uint3{at.group_x, at.group_y, 0},
        uint3{at.in_group, 0, 0});
  };
  variants().push_back({kernel, input, target, run_thread});
  return true;
}

} // namespace emulator
