// Launches a kernel through MLX's Metal command encoder.

#include "csrc/backend/geometry.h"
#include "csrc/backend/launch.h"
#include "csrc/backend/variant.h"
#include "mlx/backend/metal/device.h"

namespace mlx_losses::gpu {
namespace {

MTL::ComputePipelineState* pipeline_of(
    const Variant& variant,
    mx::Stream stream) {
  auto& device = mx::metal::device(stream.device);
  auto* library = device.get_library(
      variant.name(), [&] { return variant.metal_source(); });
  return device.get_kernel("run_loss", library);
}

} // namespace

void launch(Launch launch, mx::Stream stream) {
  auto* pipeline = pipeline_of(Variant::of(launch), stream);
  Params& params = launch.params;
  const Grid grid =
      choose_grid(params, pipeline->maxTotalThreadsPerThreadgroup());
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    launch.allocate(buffer);
  }

  auto& encoder = mx::metal::get_command_encoder(stream);
  encoder.set_compute_pipeline_state(pipeline);
  for (; params.stage < params.stages; ++params.stage) {
    // Binding is also how MLX learns that a stage must wait for the last one.
    for (int buffer = 0; buffer < kBufferCount; ++buffer) {
      auto& array = launch.arrays[buffer];
      if (!array) { // Metal wants every argument bound, even if unused.
        encoder.set_input_array(*launch.arrays[kResult], buffer);
      } else if (is_written(buffer)) {
        encoder.set_output_array(*array, buffer);
      } else {
        encoder.set_input_array(*array, buffer);
      }
    }
    encoder.set_bytes(params, kBufferCount);
    encoder.dispatch_threadgroups(
        MTL::Size(grid.width, grid.height, 1), MTL::Size(grid.threads, 1, 1));
  }
  if (launch.arrays[kPartials]) {
    encoder.add_temporary(*launch.arrays[kPartials]);
  }
}

void when_done(mx::Stream stream, std::function<void()> task) {
  const MTL::HandlerFunction handler = [task](MTL::CommandBuffer*) { task(); };
  mx::metal::get_command_encoder(stream)
      .get_command_buffer()
      ->addCompletedHandler(handler);
}

} // namespace mlx_losses::gpu
