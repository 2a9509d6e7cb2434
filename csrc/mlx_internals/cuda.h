// Reaches MLX's CUDA back end, without the CUDA toolkit.
//
// MLX exports no way to allocate device memory, so everything goes through the
// primitive that `fast::cuda_kernel` builds. That also lets one Linux binary
// serve MLX's CPU and CUDA builds alike.
#pragma once

#include "csrc/common/arrays.h"
#include "mlx/fast.h"

// MLX's own declaration would need the toolkit's headers. These are weak, as
// only the CUDA build has them.
//
// Assumes (MLX 0.32.4 to 0.32.5; test: test_mlx_for_cuda_exports_our_symbols)
// that MLX exports them with these signatures.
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

namespace mlx_losses::cuda {

// Throws if this MLX does not export its encoder.
mx::cu::CommandEncoder& encoder_of(mx::Stream stream);

// Launches a kernel that `fast::cuda_kernel` made, in the middle of another
// op's evaluation. Returns its one output, which is bytes of this shape.
//
// Assumes (MLX 0.32.4 to 0.32.5; test: chunks_in_float32) that the kernel's
// primitive can be evaluated outside the graph. That test needs a GPU for this.
mx::array run_now(
    const mx::fast::CustomKernelFunction& kernel,
    const Arrays& inputs,
    const mx::Shape& shape,
    std::tuple<int, int, int> threads,
    int threads_per_block,
    mx::Stream stream);

// Gives `array` device memory: the output of a kernel that does nothing.
void allocate(mx::array& array, mx::Stream stream);

} // namespace mlx_losses::cuda
