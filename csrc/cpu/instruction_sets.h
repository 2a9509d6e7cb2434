#pragma once

#include <string>
#include <vector>

#include "csrc/cpu/kernels.h"

namespace mlx_losses::cpu {

// The sets that this machine can run, best first.
std::vector<std::string> instruction_sets();

// The best set is the default. Tests choose the others.
void use_instruction_set(const std::string& name);

Kernel find_kernel(const char* name, const Params& params);

} // namespace mlx_losses::cpu
