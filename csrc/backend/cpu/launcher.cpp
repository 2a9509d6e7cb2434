// Launches a kernel on the CPU's threads.

#include <sys/mman.h>

#include "csrc/backend/cpu/instruction_sets.h"
#include "csrc/backend/cpu/threads.h"
#include "csrc/backend/launch.h"
#include "mlx/backend/cpu/encoder.h"

namespace mlx_losses::cpu {
namespace {

// Enough work to pay for waking a thread, in classes. A row's own scalars cost
// about as much as `kRowCost` of them.
constexpr int64_t kRangeCost = 1 << 17;
constexpr int64_t kRowCost = 32;

Type type_of(mx::Dtype dtype) {
  return dtype == mx::float16 ? Type::float16
      : dtype == mx::bfloat16 ? Type::bfloat16
                              : Type::float32;
}

// A large gradient is often new memory, whose page faults would take several
// times as long as the kernel. macOS has no such hint.
void ask_for_huge_pages([[maybe_unused]] mx::array& array) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(array.data<void>());
  const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (start + array.nbytes()) / kHugePage * kHugePage;
  if (first < end) {
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
#endif
}

Memory memory_of(Launch& launch) {
  Memory memory{
      {},
      type_of(launch.input_type),
      type_of(launch.target_type.value_or(launch.input_type))};
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    if (auto& array = launch.arrays[buffer]) {
      memory.buffers[buffer] = array->data<void>();
    }
  }
  return memory;
}

} // namespace

void launch(Launch launch, mx::Stream stream) {
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    if (launch.allocate(buffer)) {
      ask_for_huge_pages(*launch.arrays[buffer]);
    }
  }
  if (const auto& partials = launch.arrays[kPartials]) {
    mx::cpu::get_command_encoder(stream).add_temporary(*partials);
  }
  when_done(
      stream,
      [kernel = find_kernel(launch.kernel, launch.params),
       memory = memory_of(launch),
       params = launch.params]() mutable {
        const int64_t grain = 1 + kRangeCost / (params.part_length + kRowCost);
        for (; params.stage < params.stages; ++params.stage) {
          parallel_for(
              params.rows * params.parts,
              grain,
              [&](int64_t first, int64_t end) {
                kernel(params, memory, first, end);
              });
        }
      });
}

void when_done(mx::Stream stream, std::function<void()> task) {
  enqueue_on_cpu(stream, std::move(task));
}

} // namespace mlx_losses::cpu
