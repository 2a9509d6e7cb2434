// MLX exports no way to allocate device memory, so a launch goes through the
// primitive that `fast::cuda_kernel` builds. That needs no CUDA toolkit, and
// lets one Linux binary serve MLX's CPU and CUDA builds alike.

#include <cstring>

#include "csrc/gpu/source.h"
#include "csrc/launch.h"
#include "csrc/plan.h"
#include "mlx/fast.h"
#include "mlx/primitives.h"

// Weak, because only the CUDA build has them. MLX's own declaration would need
// the toolkit's headers.
namespace mlx::core::cu {

class CommandEncoder {
 public:
  [[gnu::weak, gnu::visibility("default")]] void set_output_array(const array&);
  [[gnu::weak, gnu::visibility("default")]] void add_completed_handler(std::function<void()>);
};

[[gnu::weak, gnu::visibility("default")]] CommandEncoder& get_command_encoder(Stream);

} // namespace mlx::core::cu

namespace mlx_losses::gpu {
namespace {

// There are no launch bounds on this route. With 512 threads, a kernel may use
// 128 registers.
constexpr int kThreadLimit = 512;

// As cuda_entry.h knows them.
constexpr std::array<const char*, kSlots> kSlotNames{
    "inputs", "targets", "cotangent", "loss", "inputs_grad", "targets_grad", "partials"};

mx::array as_array(const Params& params) {
  std::array<uint32_t, sizeof params / 4> words;
  std::memcpy(words.data(), &params, sizeof params);
  return mx::array(words.begin(), {int(words.size())}, mx::uint32);
}

void launch_stage(Launch& launch, Grid grid, mx::Stream stream) {
  auto& encoder = mx::cu::get_command_encoder(stream);
  const Variant variant{launch.kernel, launch.input_type, launch.target_type};
  const mx::array params = as_array(launch.params);

  // The primitive allocates every output and must have one. So arrays that
  // have memory go in as inputs, also those that the kernel writes.
  std::string name = variant.name() + "_";
  std::vector<std::string> input_names{"params"}, output_names{"unused"};
  std::vector<mx::array> inputs{params};
  std::vector<mx::Shape> shapes{{1}};
  std::vector<mx::Dtype> dtypes{mx::uint8};
  std::vector<int> allocated;
  for (int slot = 0; slot < kSlots; ++slot) {
    const auto& array = launch.arrays[slot];
    if (launch.needs_memory(slot)) {
      name += 'o';
      output_names.push_back(kSlotNames[slot]);
      shapes.push_back(array->shape());
      dtypes.push_back(array->dtype());
      allocated.push_back(slot);
    } else {
      name += array ? 'i' : 'n';
      input_names.push_back(kSlotNames[slot]);
      inputs.push_back(array.value_or(params));
      if (array && is_written(slot)) {
        encoder.set_output_array(*array);
      }
    }
  }

  auto kernel = mx::fast::cuda_kernel(
      name, input_names, output_names, Variant::cuda_body(), variant.cuda_header(), false);
  auto outputs = kernel(
      inputs,
      shapes,
      dtypes,
      {grid.width * grid.threads, grid.height, 1},
      {grid.threads, 1, 1},
      {},
      std::nullopt,
      false,
      stream);
  outputs[0].primitive().eval_gpu(inputs, outputs);
  outputs[0].detach();
  for (size_t i = 0; i < allocated.size(); ++i) {
    launch.arrays[allocated[i]]->copy_shared_buffer(outputs[i + 1]);
  }
  // MLX keeps the operands alive until the kernel is done, but not these.
  encoder.add_completed_handler(
      [params, unused = outputs[0], partials = launch.arrays[kPartials]] {});
}

} // namespace

void launch(Launch launch, mx::Stream stream) {
  const Grid grid = plan_grid(launch.params, kThreadLimit);
  for (; launch.params.stage < launch.params.stages; ++launch.params.stage) {
    launch_stage(launch, grid, stream);
  }
}

} // namespace mlx_losses::gpu
