// The edits of MLX's graph that fuse a loss with its gradient.
//
// MLX is lazy: when it asks a loss for its vjp, the loss has not run yet. So
// the node can take the real cotangent as one more input and the gradients as
// more outputs, and one kernel computes them all.
#pragma once

#include "csrc/loss.h"

namespace mlx_losses::fusion {

// False if `loss` has run, or if `cotangent` may need it, which would make a
// cycle.
bool can_wait_for(const mx::array& loss, const mx::array& cotangent);

// Turns `loss` into the first output of `fused`, and returns the others: one
// gradient for each operand in `wanted`.
Arrays add_gradients(
    mx::array loss,
    const std::shared_ptr<mx::Primitive>& fused,
    const mx::array& cotangent,
    const std::vector<int>& wanted);

// For the node with these outputs, which `can_wait_for` what `inputs` need.
void replace_last_inputs(const Arrays& outputs, const Arrays& inputs);

// Whether this is the zero that MLX passes for an output that nothing used.
bool is_absent(const mx::array& cotangent);

// Sends the running backward pass's gradient for one operand nowhere. A loss
// only seems to depend on its appended cotangent, and in that array's graph
// even a zero could meet an infinity or an op without a vjp.
void divert_gradient(const Arrays& outputs, int operand, mx::Stream stream);

// `array::is_donatable` for the operand of a node with several outputs.
bool is_donatable(const Arrays& operands, int operand, Arrays& outputs);

} // namespace mlx_losses::fusion
