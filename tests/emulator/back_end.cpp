// The emulated GPU in the place of the CPU kernels, so that any test of the
// public functions can run on the Metal source.

#include <cstring>
#include <mutex>

#include "tests/emulator/device.h"

namespace emulator {
namespace {

std::mutex one_launch_at_a_time;
int thread_limit = 1024;
int launches = 0;

void run(const char* kernel, const Params& params, const Buffers& buffers) {
  std::lock_guard lock(one_launch_at_a_time);
  for (const Variant& variant : variants()) {
    if (variant.kernel == kernel && variant.input == buffers.inputs.type && variant.target == buffers.targets.type) {
      return dispatch(variant, params, buffers, thread_limit, ++launches);
    }
  }
  std::abort();
}

} // namespace

// The CPU launcher asks for ranges of rows. The first one runs the whole grid.
extern "C" mlx_losses::cpu::Kernel find_kernel(const char* name) {
#define MATCH(kernel, targets)                                                        \
  if (std::strcmp(name, #kernel) == 0) {                                              \
    return [](const Params& params, const Buffers& buffers, int64_t first, int64_t) { \
      if (first == 0) {                                                               \
        run(#kernel, params, buffers);                                                \
      }                                                                               \
    };                                                                                \
  }
  FOR_EACH_KERNEL(MATCH)
  return nullptr;
}

extern "C" void set_thread_limit(int limit) {
  thread_limit = limit;
}

extern "C" int launch_count() {
  return launches;
}

} // namespace emulator
