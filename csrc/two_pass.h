// A function with a backward pass of its own, which gives the value as well.
//
// Unlike `mx::custom_function`, it tells that pass which gradients are wanted.
// And where it can, it takes its value from that pass, so that the forward pass
// never runs.
#pragma once

#include <functional>

#include "csrc/loss.h"

namespace mlx_losses {

struct Passes {
  std::function<mx::array(const Arrays& operands)> forward;
  // Returns the value, then the gradient of each operand in `wanted`. The value
  // is dropped unless `gives_value` is set.
  std::function<Arrays(
      const Arrays& operands,
      const mx::array& cotangent,
      const std::vector<int>& wanted,
      bool gives_value)>
      backward;
};

mx::array two_pass(const Passes& passes, Arrays operands, mx::Stream stream);

} // namespace mlx_losses
