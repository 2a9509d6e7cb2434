// A function with a backward pass of its own, which gives its values as well.
//
// Unlike `mx::custom_function`, it tells that pass which gradients are wanted,
// and which values have a cotangent. And where it can, it takes its values from
// that pass, so that the forward pass never runs.
#pragma once

#include <functional>
#include <map>

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Where the function's values stand when its backward pass is built.
enum class ValueState {
  kKnown, // They have been evaluated, or may not be replaced.
  kNotNeededYet, // They can wait for the cotangents.
  kNeededFirst, // A cotangent may depend on them.
};

struct Passes {
  std::function<Arrays(const Arrays& operands)> forward;
  // Returns the values, and the gradient of each operand in `wanted`. With no
  // values, the forward pass's stand. `cotangents` are by the values' numbers.
  std::function<std::pair<Arrays, Arrays>(
      const Arrays& operands,
      const std::map<int, mx::array>& cotangents,
      const std::vector<int>& wanted,
      ValueState)>
      backward;
  // Returns the values' tangents, from those of the operands in `moving`.
  std::function<Arrays(
      const Arrays& operands,
      const std::vector<int>& moving,
      const Arrays& directions)>
      tangents;
  // Whether the backward pass's values may replace the forward pass's.
  bool may_edit_graph;
};

// Adds the function to MLX's graph, and returns its values.
Arrays two_pass(const Passes& passes, Arrays operands, mx::Stream stream);

} // namespace mlx_losses
