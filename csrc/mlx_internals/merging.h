// A way around a fault of `mx::compile`. When it merges three equal nodes, it
// can lose track of one, and then throws std::out_of_range. Derivatives of the
// reference formulas are full of equal nodes.
#pragma once

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Keeps compile from merging the arithmetic between `given` and `results`, by
// giving all ops of one kind the same primitive object. Returns `results`.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: second_derivatives_hold) that ops of one
// name, type and stream can share a primitive.
// Assumes (MLX 0.32.2 to 0.32.5; test: test_shared_primitives_are_not_merged)
// that compile never merges nodes that do.
Arrays prevent_merging(Arrays results, const std::vector<Arrays>& given);

} // namespace mlx_losses
