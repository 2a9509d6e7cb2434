// The way into every loss.
#pragma once

#include <map>
#include <string_view>

#include "csrc/common/arrays.h"
#include "csrc/common/loss_call.h"

namespace mlx_losses {

// Adds the loss called `name` to MLX's graph. It runs on its kernel, unless it
// has none for these operands, or `use_reference` asks for its formula.
mx::array apply(
    std::string_view name,
    const std::map<Buffer, mx::array>& operands,
    const Options& options,
    bool use_reference,
    mx::Stream stream);

} // namespace mlx_losses
