// A batch's sums. On the CPU each is one op of ours, unless `plain` is set: the
// half dozen of MLX's would cost a small model more than its loss.
#pragma once

#include "csrc/loss.h"

namespace mlx_losses {

// Of all elements, without the drift of a running float32 sum.
mx::array total(const mx::array& x, bool plain, mx::Stream stream);

// How many int64 labels are not ignored, but at least 1.
mx::array count_labels(const mx::array& labels, bool plain, mx::Stream stream);

} // namespace mlx_losses
