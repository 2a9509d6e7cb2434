#pragma once

#include <string_view>

#include "csrc/params.h"
#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_losses {

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

// What an operand holds. Logits become cap * tanh(logits * scale / cap).
struct Side {
  Space space = kLogits;
  double scale = 1;
  double cap = 0; // 0 for none.
  // As a model's own cap does. Otherwise -inf still masks its class.
  bool caps_infinity = false;

  // In the terms of metal/scaling.h.
  double gain() const {
    return cap > 0 ? cap : scale;
  }

  double squeeze() const {
    return cap > 0 ? scale / cap : 0;
  }
};

struct Options {
  // How many trailing axes make up one row. With 0 the loss is element-wise.
  int row_axes;
  Side inputs;
  Side targets;
  double label_smoothing;
  double z_loss;
  double eps;
  double beta;
  int slices; // Of the classes, of which the operands hold one.
  bool has_mask;
};

namespace plain {
struct Tensor;
class Rows;
} // namespace plain

// A loss in plain MLX ops.
using Formula = plain::Tensor(const plain::Rows&);

// Its operands are the inputs, the targets, and perhaps class weights or a mask
// of the rows that count. Targets are int64 labels, one per row, or floats in
// the shape of the inputs.
struct Loss {
  const char* name; // Of its kernel too.
  Form form;
  Formula* formula;
  Options options;

  mx::array in_plain_ops(const Arrays& operands, mx::Stream stream) const;
};

// Runs the loss called `name` on its kernel, unless it has none for these types
// or `plain` asks for the formula.
mx::array apply(
    std::string_view name,
    Arrays operands,
    const Options& options,
    bool plain,
    mx::Stream stream);

} // namespace mlx_losses
