#pragma once

#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_losses {

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

// A loss of `inputs` and `targets`, with its options. The targets are int64
// labels, one per row, or floats in the shape of the inputs.
struct Loss {
  using Formula = mx::array (*)(const Loss&, const mx::array& inputs, const mx::array& targets, mx::Stream);

  // One of FOR_EACH_KERNEL in metal/catalog.h, or null if there is none.
  const char* kernel;
  // The same loss in plain MLX ops.
  Formula formula;
  // How many trailing axes make up one row. With 0 the loss is element-wise.
  int row_axes = 1;

  double label_smoothing = 0;
  double eps = 0;
};

// Runs on the kernel, unless there is none for this loss and type or `plain`
// asks for the formula.
mx::array apply(
    const Loss& loss,
    const mx::array& inputs,
    const mx::array& targets,
    bool plain,
    mx::Stream stream);

} // namespace mlx_losses
