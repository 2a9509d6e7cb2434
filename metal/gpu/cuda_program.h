// The text that CUDA compiles, once csrc/backend/variant.cpp has named the
// variant. MLX appends the kernel's signature, and cuda_entry.h as its body.

#include "cuda_prelude.h"

#define device
#define thread
#define threadgroup
#define constant

#include "program.h"

// CUDA's own qualifiers are macros that use these words.
#undef device
#undef thread
#undef threadgroup
#undef constant

// The signature that MLX writes has no launch bounds. Without them a kernel may
// take too many registers to launch. The 1 keeps the compiler from spilling
// some so as to fit a second block.
#undef __global__
#define __global__ __attribute__((global)) __launch_bounds__(LOSS_THREADS, 1)
