// MLX exports no way to allocate device memory, so a launch goes through the
// primitive that `fast::cuda_kernel` builds. That needs no CUDA toolkit, and
// lets one Linux binary serve MLX's CPU and CUDA builds alike.

#include "csrc/gpu/source.h"
#include "csrc/launch.h"
#include "csrc/plan.h"
#include "mlx/fast.h"
#include "mlx/primitives.h"
#include "mlx/version.h"

// Weak, because only the CUDA build has them, and the methods only from 0.32.4
// on. MLX's own declaration would need the toolkit's headers.
namespace mlx::core::cu {

class CommandEncoder {
 public:
  [[gnu::weak, gnu::visibility("default")]] void set_output_array(const array&);
  [[gnu::weak, gnu::visibility("default")]] void add_completed_handler(
      std::function<void()>);
  [[gnu::weak, gnu::visibility("default")]] void commit();
};

[[gnu::weak,
  gnu::visibility("default")]] CommandEncoder& get_command_encoder(Stream);

} // namespace mlx::core::cu

namespace mlx_losses::gpu {
namespace {

mx::cu::CommandEncoder& encoder_of(mx::Stream stream) {
  // MLX exports all of the methods or none. Volatile, or GCC would take it that
  // a method's address is never null.
  const volatile auto method = &mx::cu::CommandEncoder::commit;
  if (!method) {
    throw std::runtime_error(
        std::string("[mlx_losses] MLX ") + mx::version() +
        " does not export its CUDA command encoder. Install MLX 0.32.4 or "
        "later, and run `python -m mlx_losses rebuild`.");
  }
  return mx::cu::get_command_encoder(stream);
}

// Runs a kernel that `fast::cuda_kernel` made, and returns its output bytes.
mx::array run_now(
    const mx::fast::CustomKernelFunction& kernel,
    const std::vector<mx::array>& inputs,
    const mx::Shape& shape,
    Grid grid,
    mx::Stream stream) {
  auto outputs = kernel(
      inputs,
      {shape},
      {mx::uint8},
      {grid.width * grid.threads, grid.height, 1},
      {grid.threads, 1, 1},
      {},
      std::nullopt,
      false,
      stream);
  outputs[0].primitive().eval_gpu(inputs, outputs);
  outputs[0].detach();
  return outputs[0];
}

// Device memory is the output of a kernel that does nothing.
void allocate(mx::array& array, mx::Stream stream) {
  static const auto nothing =
      mx::fast::cuda_kernel("mlx_losses_allocate", {}, {"bytes"}, "");
  mx::Shape shape = array.shape();
  shape.push_back(array.itemsize());
  const mx::array bytes = run_now(nothing, {}, shape, {1, 1, 1, 0}, stream);
  array.copy_shared_buffer(
      bytes, array.strides(), {true, true, array.ndim() <= 1}, array.size());
}

// With every argument as bytes, a variant has one signature and compiles once.
mx::array as_bytes(const mx::array& array) {
  mx::array bytes({1}, mx::uint8, nullptr, {});
  bytes.copy_shared_buffer(array, {1}, {true, true, true}, array.data_size());
  return bytes;
}

mx::array as_bytes(const Params& params) {
  return mx::array(
      reinterpret_cast<const uint8_t*>(&params),
      {int(sizeof params)},
      mx::uint8);
}

} // namespace

void launch(Launch launch, mx::Stream stream) {
  auto& encoder = encoder_of(stream);
  const Variant variant = Variant::of(launch);
  Params& params = launch.params;
  const Grid grid =
      plan_grid(params, variant.cuda_thread_limit(), launch.input_type.size());
  // The primitive allocates its outputs and must have one, so even the buffers
  // that the kernel writes go in as inputs.
  const auto kernel = mx::fast::cuda_kernel(
      variant.name(),
      Variant::cuda_arguments(),
      {"unused"},
      Variant::cuda_body(),
      variant.cuda_header(),
      false,
      grid.kept_bytes);
  for (int slot = 0; slot < kSlots; ++slot) {
    if (launch.needs_memory(slot)) {
      allocate(*launch.arrays[slot], stream);
    }
  }

  for (; params.stage < params.stages; ++params.stage) {
    const mx::array scalars = as_bytes(params);
    std::vector<mx::array> arguments;
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto& array = launch.arrays[slot];
      arguments.push_back(array ? as_bytes(*array) : scalars);
      if (array && is_written(slot)) {
        encoder.set_output_array(*array);
      }
    }
    arguments.push_back(scalars);
    const mx::array unused = run_now(kernel, arguments, {1}, grid, stream);
    // MLX keeps the operands alive until the kernel is done, but not these.
    encoder.add_completed_handler(
        [scalars, unused, partials = launch.arrays[kPartials]] {});
  }
}

void when_done(mx::Stream stream, std::function<void()> task) {
  auto& encoder = encoder_of(stream);
  // A commit adds the handler that frees the work's operands. It must run
  // before ours, or the next chunk would be allocated beside the last.
  encoder.commit();
  encoder.add_completed_handler(std::move(task));
}

} // namespace mlx_losses::gpu
