#include <sys/mman.h>

#include "csrc/cpu/instruction_sets.h"
#include "csrc/cpu/threads.h"
#include "csrc/launch.h"
#include "mlx/backend/cpu/encoder.h"

namespace mlx_losses::cpu {
namespace {

// Enough work to pay for waking a thread, in classes. A row's own scalars cost
// about as much as `kRowCost` of them.
constexpr int64_t kRangeCost = 1 << 17;
constexpr int64_t kRowCost = 32;

Type type_of(mx::Dtype dtype) {
  switch (dtype) {
    case mx::float16:
      return Type::float16;
    case mx::bfloat16:
      return Type::bfloat16;
    case mx::int64:
      return Type::int64;
    default:
      return Type::float32;
  }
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

Buffers buffers_of(Launch& launch) {
  auto data = [&](Slot slot) {
    auto& array = launch.arrays[slot];
    return array ? array->data<void>() : nullptr;
  };
  const Type input = type_of(launch.input_type);
  const Type target = type_of(launch.target_type);
  return {
      {data(kInputs), input},
      {data(kTargets), target},
      static_cast<float*>(data(kWeights)),
      static_cast<float*>(data(kCotangent)),
      static_cast<float*>(data(kLoss)),
      {data(kInputsGrad), input},
      {data(kTargetsGrad), target},
      static_cast<float*>(data(kPartials))};
}

} // namespace

void launch(Launch launch, mx::Stream stream) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (launch.allocate(slot)) {
      ask_for_huge_pages(*launch.arrays[slot]);
    }
  }
  if (const auto& partials = launch.arrays[kPartials]) {
    mx::cpu::get_command_encoder(stream).add_temporary(*partials);
  }
  when_done(
      stream,
      [kernel = find_kernel(launch.kernel, launch.params),
       buffers = buffers_of(launch),
       params = launch.params]() mutable {
        const int64_t grain = 1 + kRangeCost / (params.part_length + kRowCost);
        for (; params.stage < params.stages; ++params.stage) {
          parallel_for(
              params.rows * params.parts,
              grain,
              [&](int64_t first, int64_t end) {
                kernel(params, buffers, first, end);
              });
        }
      });
}

void when_done(mx::Stream stream, std::function<void()> task) {
  // It throws for another thread's stream, before anything is queued there.
  mx::cpu::get_command_encoder(stream);
  // The encoder's inline `dispatch` would count tasks whose end may wake
  // nobody, as csrc/scheduler.cpp explains. MLX counts each op itself.
  mx::scheduler::enqueue(stream, std::move(task));
}

} // namespace mlx_losses::cpu
