// Makes MLX wait for a stream in the middle of an evaluation.
//
// A primitive cannot wait by itself: what it waits for may sit in a GPU command
// buffer that MLX has not committed. But after each op, if too many tasks are
// unfinished, MLX commits its work and waits for one of them.
#pragma once

#include <span>

#include "csrc/loss.h"

namespace mlx_losses {

// MLX waits when more tasks than this are unfinished.
constexpr int kMostActiveTasks = 10;

// Has MLX wait for one task after every op, until the work that `stream` has
// now is done. The memory of `written`, which that work may still be writing,
// lives until then.
void hold_until_done(mx::Stream stream, std::span<const mx::array> written);

} // namespace mlx_losses
