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

// Whether a kernel's fast path, which metal/core/row.h explains, will do.
// Static, since the CPU's kernels may share no function with other code.
static constexpr bool fits_fast_path(const Params& params) {
  return params.inputs_tanh_scale == 0 && params.targets_tanh_scale == 0 &&
      params.stages == 1;
}

} // namespace mlx_losses
