// Chooses among the builds of the CPU kernels, by what the processor can run.
#pragma once

#include <string>
#include <vector>

#include "csrc/backend/cpu/kernels.h"

namespace mlx_losses::cpu {

// Lists the sets that this machine can run, best first.
std::vector<std::string> instruction_sets();

// Switches to another set than the best, for tests.
void use_instruction_set(const std::string& name);

Kernel find_kernel(const char* name, const Params& params);

} // namespace mlx_losses::cpu
