// How a launch is spread over threads. A plan depends on the shape alone, so
// results are the same bits on every run and for any number of CPU threads.
#pragma once

#include "csrc/params.h"

namespace mlx_losses {

// Sets the shape, and cuts long rows into parts. An element-wise loss is one
// row that needs no totals.
Params plan_rows(int64_t rows, int64_t classes, bool elementwise);

struct Grid {
  int width; // In threadgroups.
  int height;
  int threads; // Per threadgroup.
  int kept_bytes; // Of threadgroup memory, beside the kernel's own.
};

// Sets the GPU fields of `params`, for a kernel that can run `thread_limit`
// threads per threadgroup and whose inputs have `item_size` bytes.
Grid plan_grid(Params& params, int thread_limit, int item_size);

} // namespace mlx_losses
