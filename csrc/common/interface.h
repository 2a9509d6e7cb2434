// What the host and the kernels agree on. It needs nothing of MLX.
#pragma once

#include <cstdint>

namespace mlx_losses {

using std::int32_t;
using std::int64_t;

#include "metal/interface/buffers.h"
#include "metal/interface/options.h"
#include "metal/interface/params.h"
#include "metal/losses/table.h"

// Longer rows are split into parts. This is above every vocabulary in use:
// those come with enough rows to fill a machine.
constexpr int64_t kLongestWholeRow = 1 << 19;

// Static, since the CPU's kernels may share no function with other code.
static constexpr bool has_softcap(const Params& params) {
  return params.inputs_tanh_scale != 0 || params.targets_tanh_scale != 0;
}

} // namespace mlx_losses
