// The way into every loss.
#pragma once

#include <map>
#include <string_view>

#include "csrc/common/arrays.h"
#include "csrc/common/loss_call.h"

namespace mlx_losses {

enum class Method {
  kFormula,
  kKernel, // The gradients take a launch of their own.
  kFused, // An edit of MLX's graph lets one launch give both.
};

// Adds the loss called `name` to MLX's graph. Whatever the method, it runs on
// its formula if it has no kernel for these operands.
mx::array apply(
    std::string_view name,
    const std::map<Buffer, mx::array>& operands,
    const Options& options,
    Method method,
    mx::Stream stream);

} // namespace mlx_losses
