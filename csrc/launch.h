// One description of a kernel launch, which each back end turns into its own.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "csrc/params.h"
#include "mlx/array.h"

namespace mlx_losses {

namespace mx = mlx::core;

struct Launch {
  const char* kernel;
  mx::Dtype input_type;
  mx::Dtype target_type;
  Params params;
  // Row-contiguous. Unused and empty arrays are left out, and the back end
  // allocates those that have no memory yet.
  std::array<std::optional<mx::array>, kSlots> arrays;

  bool needs_memory(int slot) const {
    return arrays[slot] && !arrays[slot]->data_shared_ptr();
  }

  // From MLX's common allocator. False if the slot needs nothing.
  bool allocate(int slot) {
    if (!needs_memory(slot)) {
      return false;
    }
    arrays[slot]->set_data(mx::allocator::malloc(arrays[slot]->nbytes()));
    return true;
  }
};

using Launcher = void(Launch, mx::Stream);

// Calls `task`, on another thread, when the stream's work so far is done.
using Notifier = void(mx::Stream, std::function<void()> task);

namespace cpu {
Launcher launch;
Notifier when_done;
} // namespace cpu

// Metal on macOS, CUDA elsewhere.
namespace gpu {
Launcher launch;
Notifier when_done;
} // namespace gpu

// On the stream's device.
Launcher run;
Notifier when_done;

// Tests send the CPU's launches to an emulated GPU. Null undoes that.
void replace_cpu(Launcher* emulated_gpu);

} // namespace mlx_losses
