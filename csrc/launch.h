// One description of a kernel launch, which each back end turns into its own.
#pragma once

#include <array>
#include <optional>

#include "csrc/params.h"
#include "mlx/array.h"

namespace mlx_losses {

namespace mx = mlx::core;

enum Slot {
  kInputs, // (rows, classes)
  kTargets, // (rows, classes), or int64 labels (rows)
  kCotangent, // float32, like the loss
  kLoss, // float32 (rows), or like the inputs if element-wise
  kInputsGrad,
  kTargetsGrad,
  kPartials, // float32 (rows, kMaxPartials, parts), for cut rows
  kSlots
};

constexpr bool is_written(int slot) {
  return slot >= kLoss;
}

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

  void allocate() {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (needs_memory(slot)) {
        arrays[slot]->set_data(mx::allocator::malloc(arrays[slot]->nbytes()));
      }
    }
  }
};

namespace cpu {
void launch(Launch launch, mx::Stream stream);
}

// Metal on macOS, CUDA elsewhere.
namespace gpu {
void launch(Launch launch, mx::Stream stream);
}

} // namespace mlx_losses
