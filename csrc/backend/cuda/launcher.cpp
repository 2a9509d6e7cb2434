// Launches a kernel through MLX's CUDA back end.
//
// The kernel's arguments are all bytes, so a variant has one signature:
//
// - Every buffer, as an input. One that has no memory is the same as `head`.
// - `head` and `tail`, whose strides hold the Params.
// - Every buffer that can be written, as an output, which MLX allocates. It is
//   a spare byte where the buffer is unused or has memory already.

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "csrc/backend/geometry.h"
#include "csrc/backend/launch.h"
#include "csrc/backend/variant.h"
#include "csrc/mlx_internals/cuda.h"

namespace mlx_losses::gpu {
namespace {

mx::array spare_byte() {
  return mx::array({1}, mx::uint8, nullptr, {});
}

// Returns the primitive that launches this variant on this grid. MLX builds the
// kernel's text for each one, so they are kept.
mx::Primitive&
launcher_of(const Variant& variant, Grid grid, mx::Stream stream) {
  using Key = std::tuple<
      std::string,
      mx::Dtype::Val,
      mx::Dtype::Val,
      bool,
      int,
      int,
      int,
      int>;
  static std::mutex mutex;
  static auto* known = new std::map<Key, std::shared_ptr<mx::Primitive>>;
  const std::lock_guard lock(mutex);
  auto& primitive = (*known)[{
      variant.kernel,
      variant.input_type.val(),
      variant.target_type.value_or(variant.input_type).val(),
      variant.is_fast_path,
      grid.width,
      grid.height,
      grid.threads,
      stream.index}];
  if (!primitive) {
    const auto inputs = Variant::cuda_inputs(),
               outputs = Variant::cuda_outputs();
    const auto kernel = mx::fast::cuda_kernel(
        variant.name(),
        inputs,
        outputs,
        Variant::cuda_body(),
        variant.cuda_header(),
        false);
    primitive = kernel(
                    Arrays(inputs.size(), spare_byte()),
                    std::vector<mx::Shape>(outputs.size(), {1}),
                    std::vector<mx::Dtype>(outputs.size(), mx::uint8),
                    {grid.width * grid.threads, grid.height, 1},
                    {grid.threads, 1, 1},
                    {},
                    std::nullopt,
                    false,
                    stream)[0]
                    .primitive_ptr();
  }
  return *primitive;
}

// Rounds a number up to five bits, so that batches of every size share a few
// grids. The blocks past the last row do nothing.
int rounded_up(int blocks) {
  const int unit = std::max(std::bit_floor(unsigned(blocks)) / 16, 1u);
  return (blocks + unit - 1) / unit * unit;
}

} // namespace

void launch(Launch launch, mx::Stream stream) {
  auto& encoder = cuda::encoder_of(stream);
  const Variant variant = Variant::of(launch);
  Params& params = launch.params;
  Grid grid = choose_grid(params, variant.cuda_thread_limit());
  grid.width = params.grid_width = rounded_up(grid.width);
  mx::Primitive& launcher = launcher_of(variant, grid, stream);

  for (; params.stage < params.stages; ++params.stage) {
    std::array<cuda::ByValue, 2> halves{};
    static_assert(sizeof params <= sizeof halves);
    std::memcpy(&halves, &params, sizeof params);
    const mx::array head = cuda::in_strides(halves[0]);
    Arrays inputs, outputs, spares;
    for (int buffer = 0; buffer < kBufferCount; ++buffer) {
      const auto& array = launch.arrays[buffer];
      const bool is_new = launch.needs_memory(buffer);
      inputs.push_back(array && !is_new ? *array : head);
      if (is_written(buffer)) {
        outputs.push_back(is_new ? *array : spares.emplace_back(spare_byte()));
        if (array && !is_new) {
          encoder.set_output_array(*array);
        }
      }
    }
    inputs.insert(inputs.end(), {head, cuda::in_strides(halves[1])});
    cuda::run_now(launcher, inputs, outputs);
    // MLX keeps the operands alive until the kernel is done, but not these.
    encoder.add_completed_handler(
        [spares, partials = launch.arrays[kPartials]] {});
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
