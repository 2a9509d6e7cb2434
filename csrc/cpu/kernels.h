// The CPU kernels' interface. kernels.cpp is compiled once per instruction set,
// so it must share no inline function with the rest of the program: the linker
// could pick a copy that this machine cannot run.
#pragma once

#include "csrc/params.h"

namespace mlx_losses::cpu {

// Types are looked up once per pack, which costs little beside the arithmetic
// and lets one kernel serve every pair of them.
enum class Type { float32, float16, bfloat16, int64 };

struct Pointer {
  void* data;
  Type type;
};

struct Buffers {
  Pointer inputs;
  Pointer targets;
  float* weights;
  float* cotangent;
  float* loss;
  Pointer inputs_grad;
  Pointer targets_grad;
  float* partials;
};

// Works through the row parts numbered `first` up to `end`.
using Kernel =
    void (*)(const Params&, const Buffers&, int64_t first, int64_t end);

// Null for a name that metal/catalog.h lacks.
using FindKernel = Kernel (*)(const char* name, const Params&);

Kernel find_kernel_baseline(const char* name, const Params&);
Kernel find_kernel_avx2(const char* name, const Params&);
Kernel find_kernel_avx512(const char* name, const Params&);

} // namespace mlx_losses::cpu
