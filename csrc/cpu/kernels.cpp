// The losses in metal/, compiled over this instruction set's vectors.

#include "csrc/cpu/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "mlx_losses supports x86-64 and arm64, as MLX does."
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define LOSS_LEAN false

// Metal's address spaces.
#define device
#define thread
#define constant

namespace mlx_losses::cpu {
namespace {

#include "csrc/cpu/lanes.h"

#include "metal/pack.h"

#include "csrc/cpu/half.h"
#include "csrc/cpu/memory.h"

#include "metal/kernels.h"

template <void (*kLoss)(Row<Buffers>&)>
void run(
    const Params& params,
    const Buffers& buffers,
    int64_t first,
    int64_t end) {
  const Params own = params; // No store can alias a local copy.
  for (int64_t number = first; number < end; ++number) {
    Row<Buffers> row(&own, buffers, Team{}, number);
    kLoss(row);
  }
}

} // namespace

Kernel FIND_KERNEL(const char* name) {
#define MATCH(kernel, form)                   \
  if (__builtin_strcmp(name, #kernel) == 0) { \
    return run<kernel<Row<Buffers>>>;         \
  }
  FOR_EACH_KERNEL(MATCH)
  return nullptr;
}

} // namespace mlx_losses::cpu
