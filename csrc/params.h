// What the host and the kernels agree on.
#pragma once

#include <cstdint>

namespace mlx_losses {

using std::int32_t;
using std::int64_t;

#include "metal/catalog.h"
#include "metal/params.h"

// A launch's buffers. Metal binds each at this index, and Params at kSlots.
enum Slot {
  kInputs, // (rows, classes)
  kTargets, // (rows, classes), or int64 labels (rows)
  kWeights, // float32 (classes), or a mask of zeros and ones (rows)
  kCotangent, // float32, like the loss
  kLoss, // float32, in the shape that the kernel's Form gives
  kInputsGrad,
  kTargetsGrad,
  kPartials, // float32 (rows, kMaxPartials, parts), for cut rows
  kSlots
};

// Longer rows are cut into parts. This is above every vocabulary in use: those
// come with enough rows to fill a machine.
constexpr int64_t kLongestWholeRow = 1 << 19;

// Whether a kernel's lean variant, which metal/row.h explains, will do. Static,
// since the CPU's kernels may share no function with the rest of the program.
static constexpr bool can_be_lean(const Params& params) {
  return params.inputs_squeeze == 0 && params.targets_squeeze == 0 &&
      params.stages == 1;
}

constexpr bool is_written(int slot) {
  return slot >= kLoss;
}

} // namespace mlx_losses
