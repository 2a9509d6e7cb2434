#pragma once

#include <string_view>

#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_losses {

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

struct Options {
  // How many trailing axes make up one row. With 0 the loss is element-wise.
  int row_axes;
  double label_smoothing;
  double eps;
};

// A loss in plain MLX ops. The targets are int64 labels, one per row, or floats
// in the shape of the inputs.
using Formula = mx::array(
    const mx::array& inputs,
    const mx::array& targets,
    const Options&,
    mx::Stream);

struct Loss {
  const char* name; // Of its kernel too.
  Formula* formula;
  Options options;
};

// Runs the loss called `name` on its kernel, unless it has none for these types
// or `plain` asks for the formula.
mx::array apply(
    std::string_view name,
    const mx::array& inputs,
    mx::array targets,
    const Options& options,
    bool plain,
    mx::Stream stream);

} // namespace mlx_losses
