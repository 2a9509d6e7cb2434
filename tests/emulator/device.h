// An emulated GPU: the compiled Metal variants, and a launch of one of them.
#pragma once

#include <string>
#include <vector>

#include "csrc/cpu/kernels.h"

namespace emulator {

using mlx_losses::Params;
using mlx_losses::cpu::Buffers;
using mlx_losses::cpu::Type;

struct Position {
  unsigned group_x, group_y, in_group;
};

struct Variant {
  std::string kernel;
  Type input;
  Type target;
  void (*run_thread)(const Params&, const Buffers&, float* scratch, Position);
};

// Filled by the generated files, one entry per library that Metal would build.
std::vector<Variant>& variants();

// Runs one stage on the grid that the real planner picks.
void dispatch(const Variant& variant, Params params, const Buffers& buffers, int thread_limit, unsigned seed);

} // namespace emulator
