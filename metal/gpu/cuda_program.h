// The text that CUDA compiles, once csrc/gpu/source.cpp has named the variant.
// MLX appends the kernel's signature, and cuda_entry.h as its body.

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
