// Tells when a gradient may be written over its operand, which MLX calls
// donation.
#pragma once

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Whether MLX allocated an array's memory. If not, it is borrowed, as from
// NumPy: it may start at any address, and must never be overwritten.
//
// Assumes (MLX 0.32.2 to 0.32.3; test: shared_logits_are_kept) that MLX frees
// its own memory with a function, and gives borrowed memory back with a
// closure. Later releases can simply be asked.
bool owns_memory(const mx::array& array);

// Whether the node with these inputs and outputs is all that holds one input.
// It is `array::is_donatable`, for a node with several outputs.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: unshared_logits_are_reused) that each
// output has a list of the inputs, and that `inputs` is one of those lists.
// Assumes (MLX 0.32.2 to 0.32.5; test: shared_logits_are_kept) that every other
// holder of the array or its memory shows in a reference count.
bool is_donatable(const Arrays& inputs, int input, Arrays& outputs);

} // namespace mlx_losses
