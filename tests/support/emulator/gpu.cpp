// A device process that runs the Metal source.

#include "tests/support/emulator/gpu.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/support/emulator/threadgroup.h"

namespace emulator {

std::map<std::string, Entry>& entries() {
  static std::map<std::string, Entry> all;
  return all;
}

// Its end is the array's end, where ASan stands guard.
static std::vector<float> threadgroup_memory(
    kMaxThreadgroupBytes / sizeof(float));

float* threadgroup_floats(size_t count) {
  require(count <= threadgroup_memory.size(), "too much threadgroup memory");
  return threadgroup_memory.data() + (threadgroup_memory.size() - count);
}

static void run(const Arguments& arguments) {
  static unsigned seed = 0;
  const Dispatch& dispatch = arguments.dispatch;
  const Entry entry = entries().at(dispatch.general_library());
  is_fast_path = dispatch.general_library() != dispatch.library;
  const unsigned groups = dispatch.width * dispatch.height;
  const bool backwards = ++seed % 2;
  for (unsigned i = 0; i < groups; ++i) {
    // A GPU keeps no order among threadgroups, and clears no memory for them.
    // NaN spoils a sum, and a huge number a maximum.
    const unsigned group = backwards ? groups - 1 - i : i;
    std::ranges::fill(threadgroup_memory, (seed + i) % 2 ? NAN : 1e38f);
    run_threadgroup(dispatch.threads, seed + i, [&](unsigned position) {
      entry(
          arguments,
          {group % dispatch.width, group / dispatch.width, position});
    });
  }
}

} // namespace emulator

int main() {
  return emulator::serve(emulator::run);
}
