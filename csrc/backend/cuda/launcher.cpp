// Launches a kernel through MLX's CUDA back end.

#include "csrc/backend/geometry.h"
#include "csrc/backend/launch.h"
#include "csrc/backend/variant.h"
#include "csrc/mlx_internals/cuda.h"

namespace mlx_losses::gpu {
namespace {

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
  auto& encoder = cuda::encoder_of(stream);
  const Variant variant = Variant::of(launch);
  Params& params = launch.params;
  const Grid grid = choose_grid(
      params, variant.cuda_thread_limit(), launch.input_type.size());
  // The primitive allocates its outputs and must have one, so even the buffers
  // that the kernel writes go in as inputs.
  const auto kernel = mx::fast::cuda_kernel(
      variant.name(),
      Variant::cuda_arguments(),
      {"unused"},
      Variant::cuda_body(),
      variant.cuda_header(),
      false,
      grid.cache_bytes);
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    if (launch.needs_memory(buffer)) {
      cuda::allocate(*launch.arrays[buffer], stream);
    }
  }

  for (; params.stage < params.stages; ++params.stage) {
    const mx::array scalars = as_bytes(params);
    Arrays arguments;
    for (int buffer = 0; buffer < kBufferCount; ++buffer) {
      const auto& array = launch.arrays[buffer];
      arguments.push_back(array ? as_bytes(*array) : scalars);
      if (array && is_written(buffer)) {
        encoder.set_output_array(*array);
      }
    }
    arguments.push_back(scalars);
    const mx::array unused = cuda::run_now(
        kernel,
        arguments,
        {1},
        {grid.width * grid.threads, grid.height, 1},
        grid.threads,
        stream);
    // MLX keeps the operands alive until the kernel is done, but not these.
    encoder.add_completed_handler(
        [scalars, unused, partials = launch.arrays[kPartials]] {});
  }
}

void when_done(mx::Stream stream, std::function<void()> task) {
  auto& encoder = cuda::encoder_of(stream);
  // A commit adds the handler that frees the work's operands. It must run
  // before ours, or the next chunk would be allocated beside the last.
  encoder.commit();
  encoder.add_completed_handler(std::move(task));
}

} // namespace mlx_losses::gpu
