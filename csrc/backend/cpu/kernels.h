// The CPU kernels' interface. kernels.cpp is compiled once per instruction set,
// so it must share no inline function with the rest of the program: the linker
// could pick a copy that this machine cannot run.
#pragma once

#include "csrc/common/interface.h"

namespace mlx_losses::cpu {

// A kernel looks the type up once per pack. That costs little beside the
// arithmetic, and lets one kernel serve every pair of types.
enum class Type { float32, float16, bfloat16 };

struct Memory {
  void* buffers[kBufferCount]; // Null where unused.
  Type input_type;
  Type target_type;
};

// Works through the row parts numbered `first` up to `end`.
using Kernel =
    void (*)(const Params&, const Memory&, int64_t first, int64_t end);

// Gives the fastest kernel for this launch, or null if the loss has none.
using FindKernel = Kernel (*)(const char* name, const Params&);

Kernel find_kernel_baseline(const char* name, const Params&);
Kernel find_kernel_avx2(const char* name, const Params&);
Kernel find_kernel_avx512(const char* name, const Params&);

} // namespace mlx_losses::cpu
