// The losses in metal/, compiled over this instruction set's vectors.

#include "csrc/cpu/kernels.h"

#include <memory>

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

namespace general {
#define LOSS_LEAN false
#include "metal/kernels.h"
#undef LOSS_LEAN
} // namespace general

namespace lean {
#define LOSS_LEAN true
#include "metal/kernels.h"

#include "csrc/cpu/kept_exps.h"
#include "csrc/cpu/short_rows.h"
} // namespace lean

template <typename Row, void (*kLoss)(Row&)>
void walk_rows(
    const Params& params,
    const Buffers& buffers,
    int64_t first,
    int64_t end) {
  const Params own = params; // No store can alias a local copy.
  for (int64_t number = first; number < end; ++number) {
    Row row(&own, buffers, Team{}, number);
    kLoss(row);
  }
}

template <int kVectors>
void walk_short_rows(
    const Params& params,
    const Buffers& buffers,
    int64_t first,
    int64_t end) {
  lean::ShortRows<kVectors> block(params, buffers);
  for (; first < end; first += kPackSize) {
    block.run(first, end - first < kPackSize ? end - first : int(kPackSize));
  }
}

bool equal(const char* a, const char* b) {
  return __builtin_strcmp(a, b) == 0;
}

} // namespace

Kernel FIND_KERNEL(const char* name, const Params& params) {
  if (equal(name, "cross_entropy") && lean::has_short_rows(params)) {
    return params.classes <= kLanes    ? walk_short_rows<1>
        : params.classes <= 2 * kLanes ? walk_short_rows<2>
                                       : walk_short_rows<0>;
  }
#define MATCH_IN(variant, Row, kernel)                             \
  if (equal(name, #kernel)) {                                      \
    return walk_rows<variant::Row, variant::kernel<variant::Row>>; \
  }
  // Lean variants take time to compile, so only those that gain have one.
  if (can_be_lean(params)) {
    MATCH_IN(lean, KeptRow, cross_entropy)
    MATCH_IN(lean, KeptRow, token_stats)
    MATCH_IN(lean, KeptRow, kl_mixed)
    MATCH_IN(lean, KeptRow, kl_logits)
    MATCH_IN(lean, KeptRow, js_logits)
  }
#define MATCH(kernel, form) MATCH_IN(general, Row<Buffers>, kernel)
  FOR_EACH_KERNEL(MATCH)
  return nullptr;
}

} // namespace mlx_losses::cpu
