// Makes MLX wait for a stream in the middle of an evaluation.
//
// A primitive cannot wait by itself: what it waits for may sit in a GPU command
// buffer that MLX has not committed. But after each op, if too many tasks are
// unfinished, MLX commits its work and waits for one of them.
#pragma once

#include <functional>
#include <span>

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Assumes (MLX 0.32.2 to 0.32.5; test: chunks_save_memory) that MLX waits when
// more tasks than this are unfinished.
constexpr int kMostActiveTasks = 10;

// Assumes (MLX 0.32.2 to 0.32.5; test: test_several_losses_take_turns) that MLX
// orders ops by a breadth-first search from the results, and puts a node's
// remaining inputs on a stack while this many nodes are in its queue.
constexpr int kSearchWidth = 20;

// Calls `task`, on another thread, when the stream's work so far is done.
using Notifier = void(mx::Stream, std::function<void()> task);

// Has MLX wait for one task after every op, until the work that `stream` has
// now is done. It does so by claiming tasks, which `when_done` gives back. The
// memory of `written`, which that work may still be writing, lives until then.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: chunks_in_float32) that holding an
// array's data is enough to keep a queued op from writing to freed memory.
void hold_until_done(
    mx::Stream stream,
    std::span<const mx::array> written,
    Notifier* when_done);

// Queues `task` on a CPU stream's thread. Unlike the CPU encoder's `dispatch`,
// it counts no task, whose end might wake nobody, as scheduler.cpp explains.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: test_a_queued_kernel_is_waited_for) that
// MLX itself tracks the end of each op.
void enqueue_on_cpu(mx::Stream stream, std::function<void()> task);

} // namespace mlx_losses
