// The losses in metal/, compiled over this instruction set's vectors.

#include "csrc/backend/cpu/kernels.h"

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
#include "metal/core/cursor.h"
#include "metal/core/core.h"
#include "metal/losses/table.h"
#include "csrc/backend/cpu/prefetching_row.h"
#include "csrc/backend/cpu/stored_exps.h"
#include "csrc/backend/cpu/short_rows.h"
// clang-format on

// Branches for smoothing lie outside the loops, so every path can have them.
constexpr Path kFastPath{
    .has_smoothing = true,
    .has_softcaps = false,
    .has_split_rows = false};
constexpr Path kSoftcapPath{
    .has_smoothing = true,
    .has_softcaps = true,
    .has_split_rows = false};
constexpr Path kGeneralPath{
    .has_smoothing = true,
    .has_softcaps = true,
    .has_split_rows = true};

template <const Path& kPath, typename Row, void (*kLoss)(Row&)>
void run_rows(
    const Params& params,
    const Memory& memory,
    int64_t first,
    int64_t end) {
  const Params own = params; // No store can alias a local copy.
  const Buffers buffers = typed(memory);
  for (int64_t number = first; number < end; ++number) {
    Row row(&own, buffers, Team{}, kPath, number);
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
  ShortRows<kVectors> block(params, buffers);
  for (; first < end; first += kPackSize) {
    block.run(first, end - first < kPackSize ? end - first : int(kPackSize));
  }
}

bool equal(const char* a, const char* b) {
  return __builtin_strcmp(a, b) == 0;
}

} // namespace

Kernel FIND_KERNEL(const char* name, const Params& params) {
  if (equal(name, "cross_entropy") && has_short_rows(params)) {
    return params.classes <= kLanes    ? run_short_rows<1>
        : params.classes <= 2 * kLanes ? run_short_rows<2>
                                       : run_short_rows<0>;
  }
  const bool is_whole = params.stages == 1;
  // What each entry in the table's second column gives.
#define ON_PATH(path, Row, loss) run_rows<path, Row, loss<Row>>
#define NO_KERNEL(loss) nullptr
#define GENERAL_PATH(loss) ON_PATH(kGeneralPath, PrefetchingRow, loss)
#define LATTICE(loss) GENERAL_PATH(loss)
#define BOTH_PATHS(loss)                                                  \
  is_whole && !has_softcap(params) ? ON_PATH(kFastPath, StoringRow, loss) \
                                   : GENERAL_PATH(loss)
#define ALL_PATHS(loss)                                                    \
  is_whole&& has_softcap(params) ? ON_PATH(kSoftcapPath, StoringRow, loss) \
                                 : BOTH_PATHS(loss)
#define MATCH(loss, paths, ...) \
  if (equal(name, #loss)) {     \
    return paths(loss);         \
  }
  FOR_EACH_LOSS(MATCH)
  return nullptr;
}

} // namespace mlx_losses::cpu
