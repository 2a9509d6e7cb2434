// Keeps MLX from running ahead of a loop over chunks.
//
// MLX allocates an op's output when it queues the op, and queues many before it
// waits. Left alone, it would hold several chunks of logits at once.
#pragma once

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Returns `x` as a node of its own, which is ready only when `earlier` are. If
// it `waits`, MLX queues what needs that node only once they have run.
mx::array
after(const mx::array& x, Arrays earlier, bool waits, mx::Stream stream);

// Returns a scalar that is ready when `end` is. MLX queues the ops that lead to
// `end` as one run, where it would take turns with those of another loop.
mx::array uninterrupted(const mx::array& end, mx::Stream stream);

} // namespace mlx_losses
