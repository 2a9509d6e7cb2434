#include "csrc/backend/cpu/instruction_sets.h"

#include <atomic>
#include <stdexcept>

namespace mlx_losses::cpu {
namespace {

struct InstructionSet {
  const char* name;
  FindKernel find_kernel;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      sets.push_back({"avx512", find_kernel_avx512});
    }
    sets.push_back({"avx2", find_kernel_avx2});
  }
  sets.push_back({"sse2", find_kernel_baseline});
#else
  sets.push_back({"neon", find_kernel_baseline});
#endif
  return sets;
}

const std::vector<InstructionSet> supported = detect();
std::atomic<FindKernel> chosen = supported.front().find_kernel;

} // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : supported) {
    names.push_back(set.name);
  }
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const auto& set : supported) {
    if (name == set.name) {
      chosen = set.find_kernel;
      return;
    }
  }
  throw std::invalid_argument("This machine cannot run " + name + ".");
}

Kernel find_kernel(const char* name, const Params& params) {
  if (Kernel kernel = chosen.load()(name, params)) {
    return kernel;
  }
  throw std::logic_error(std::string(name) + " has no kernel.");
}

} // namespace mlx_losses::cpu
