// Spreads a launch over threads.
#pragma once

#include "csrc/common/interface.h"

namespace mlx_losses {

// Makes the Params for this shape, with long rows split into parts. The split
// does not depend on the number of CPU threads, and so nor do the results. An
// element-wise loss is one row that needs no reduction.
Params split_rows(int64_t rows, int64_t classes, int columns);

// Makes the Params for a lattice, whose rows are sequences of these sizes.
// `has_cells` says whether each state of a frame has scores of its own.
Params
lattice_rows(int64_t rows, int frames, int states, int width, bool has_cells);

struct Grid {
  int width; // In threadgroups.
  int height;
  int threads; // Per threadgroup.
};

// Chooses a GPU's grid, and sets the GPU fields of `params`. The kernel can run
// `thread_limit` threads per threadgroup.
Grid choose_grid(Params& params, int thread_limit);

} // namespace mlx_losses
