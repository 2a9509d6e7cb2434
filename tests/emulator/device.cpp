#include "tests/emulator/device.h"

#include <cmath>

#include "csrc/plan.h"
#include "tests/emulator/threadgroup.h"

namespace emulator {

std::vector<Variant>& variants() {
  static std::vector<Variant> all;
  return all;
}

void dispatch(const Variant& variant, Params params, const Buffers& buffers, int thread_limit, unsigned seed) {
  const auto grid = mlx_losses::plan_grid(params, thread_limit);
  const unsigned groups = grid.width * grid.height;
  for (unsigned i = 0; i < groups; ++i) {
    // A GPU keeps no order among threadgroups, and clears no memory for them.
    // NaN spoils a sum, and a huge number a maximum.
    const unsigned group = seed % 2 ? groups - 1 - i : i;
    std::vector<float> scratch(mlx_losses::kScratchFloats, (seed + i) % 2 ? NAN : 1e38f);
    run_threadgroup(grid.threads, seed + i, [&](int position) {
      variant.run_thread(params, buffers, scratch.data(), {group % grid.width, group / grid.width, unsigned(position)});
    });
  }
}

} // namespace emulator
