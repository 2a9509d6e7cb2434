// Keeps MLX from running ahead of a loop over chunks.
//
// MLX allocates an op's output when it queues the op, and queues many before it
// waits. Left alone, it would hold several chunks of logits at once.
#pragma once

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Returns `x` as a node of its own, which is ready only when `earlier` are.
// MLX queues what needs that node only once they have run.
mx::array after(const mx::array& x, Arrays earlier, mx::Stream stream);

} // namespace mlx_losses
