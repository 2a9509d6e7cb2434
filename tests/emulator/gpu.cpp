// A device process that runs the Metal source.

#include "tests/emulator/gpu.h"

#include <cmath>
#include <vector>

#include "tests/emulator/threadgroup.h"

namespace emulator {

std::map<std::string, Entry>& entries() {
  static std::map<std::string, Entry> all;
  return all;
}

static void run(const Arguments& arguments) {
  static unsigned seed = 0;
  const Dispatch& dispatch = arguments.dispatch;
  const Entry entry = entries().at(dispatch.library);
  const unsigned groups = dispatch.width * dispatch.height;
  const bool backwards = ++seed % 2;
  for (unsigned i = 0; i < groups; ++i) {
    // A GPU keeps no order among threadgroups, and clears no memory for them.
    // NaN spoils a sum, and a huge number a maximum.
    const unsigned group = backwards ? groups - 1 - i : i;
    std::vector<float> memory(
        dispatch.threadgroup_bytes / sizeof(float),
        (seed + i) % 2 ? NAN : 1e38f);
    run_threadgroup(dispatch.threads, seed + i, [&](unsigned position) {
      entry(
          arguments,
          {group % dispatch.width,
           group / dispatch.width,
           position,
           {memory.data()}});
    });
  }
}

} // namespace emulator

int main() {
  return emulator::serve(emulator::run);
}
