// Keeps MLX from running ahead of a loop of large steps.
//
// MLX allocates an op's output when it queues the op, and queues many before it
// waits. Left alone, it would hold several chunks of logits at once.
#pragma once

#include "csrc/loss.h"

namespace mlx_losses {

// `x` under a new identity, which compile merges with no twin. It is ready only
// when `earlier` is, and what needs it is queued only once they have run.
mx::array after(const mx::array& x, Arrays earlier, mx::Stream stream);

// `x`, for a step that vmap cannot map. If it tries, it fails with `message`.
mx::array
refuse_vmap(const mx::array& x, std::string message, mx::Stream stream);

} // namespace mlx_losses
