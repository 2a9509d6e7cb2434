// Transforms for use inside another transform's rule.
//
// MLX's own walk the whole graph under whatever their function captures. That
// takes time, and it clears the marks by which MLX knows what an outer
// transform is tracing. These walk nothing under `arrays`. Unlike with
// `stop_gradient`, a later transform still reaches every one of them.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: test_a_nested_vjp) that a node's inputs
// can be taken away during a transform, and put back afterwards.
#pragma once

#include <functional>

#include "csrc/common/arrays.h"

namespace mlx_losses::nested {

using Function = std::function<Arrays(const Arrays&)>;

// Returns `function(arrays)`, and the gradients of the arrays at `positions`.
std::pair<Arrays, Arrays> vjp(
    const Function& function,
    const Arrays& arrays,
    const std::vector<int>& positions,
    const Arrays& cotangents,
    mx::Stream stream);

// Returns the tangents of `function(arrays)`, from those of the arrays at
// `positions`.
Arrays jvp(
    const Function& function,
    const Arrays& arrays,
    const std::vector<int>& positions,
    const Arrays& tangents,
    mx::Stream stream);

} // namespace mlx_losses::nested
