// The losses in metal/, compiled over this instruction set's vectors.

#include "csrc/backend/cpu/kernels.h"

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

// clang-format off
#include "csrc/backend/cpu/lanes.h"
#include "metal/core/pack.h"
#include "csrc/backend/cpu/half.h"
#include "csrc/backend/cpu/buffers.h"
#include "csrc/backend/cpu/memory.h"

namespace general {
#define LOSS_FAST_PATH false
#include "metal/core/core.h"
#include "metal/losses/table.h"
#undef LOSS_FAST_PATH
} // namespace general

namespace fast {
#define LOSS_FAST_PATH true
#include "metal/core/core.h"
#include "metal/losses/table.h"
#include "csrc/backend/cpu/stored_exps.h"
#include "csrc/backend/cpu/short_rows.h"
} // namespace fast
// clang-format on

template <typename Row, void (*kLoss)(Row&)>
void run_rows(
    const Params& params,
    const Memory& memory,
    int64_t first,
    int64_t end) {
  const Params own = params; // No store can alias a local copy.
  const Buffers buffers = typed(memory);
  for (int64_t number = first; number < end; ++number) {
    Row row(&own, buffers, Team{}, number);
    kLoss(row);
  }
}

template <int kVectors>
void run_short_rows(
    const Params& params,
    const Memory& memory,
    int64_t first,
    int64_t end) {
  const Buffers buffers = typed(memory);
  fast::ShortRows<kVectors> block(params, buffers);
  for (; first < end; first += kPackSize) {
    block.run(first, end - first < kPackSize ? end - first : int(kPackSize));
  }
}

bool equal(const char* a, const char* b) {
  return __builtin_strcmp(a, b) == 0;
}

} // namespace

Kernel FIND_KERNEL(const char* name, const Params& params) {
  if (equal(name, "cross_entropy") && fast::has_short_rows(params)) {
    return params.classes <= kLanes    ? run_short_rows<1>
        : params.classes <= 2 * kLanes ? run_short_rows<2>
                                       : run_short_rows<0>;
  }
  // What each entry in the table's second column gives.
#define ON_PATH(path, Row, loss) run_rows<path::Row, path::loss<path::Row>>
#define NO_KERNEL(loss) nullptr
#define GENERAL_PATH(loss) ON_PATH(general, Row<Buffers>, loss)
#define BOTH_PATHS(loss) \
  fits_fast_path(params) ? ON_PATH(fast, StoringRow, loss) : GENERAL_PATH(loss)
#define MATCH(loss, paths, ...) \
  if (equal(name, #loss)) {     \
    return paths(loss);         \
  }
  FOR_EACH_LOSS(MATCH)
  return nullptr;
}

} // namespace mlx_losses::cpu
