// A way around a fault of `mx::compile`. When it merges three equal nodes, it
// can lose track of one, and then throws std::out_of_range. Derivatives of the
// plain formulas are full of equal nodes.
#pragma once

#include "csrc/loss.h"

namespace mlx_losses {

// Keeps compile from merging the arithmetic between `given` and `results`.
Arrays keep_twins_apart(Arrays results, const std::vector<Arrays>& given);

} // namespace mlx_losses
