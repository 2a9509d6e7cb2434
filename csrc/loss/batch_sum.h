// The sums over a batch that a mean needs. On the CPU each is one op of ours,
// unless `use_formula` is set: MLX's half dozen ops would cost a small model
// more than its loss.
#pragma once

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Adds up all elements, without the drift of a running float32 sum.
mx::array total(const mx::array& x, bool use_formula, mx::Stream stream);

// Counts the int64 labels that are not ignored, but gives at least 1.
mx::array
count_labels(const mx::array& labels, bool use_formula, mx::Stream stream);

} // namespace mlx_losses
