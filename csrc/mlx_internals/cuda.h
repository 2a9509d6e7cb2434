// Reaches MLX's CUDA back end, without the CUDA toolkit.
//
// MLX exports no way to allocate device memory, so everything goes through the
// primitive that `fast::cuda_kernel` builds. That also lets one Linux binary
// serve MLX's CPU and CUDA builds alike.
#pragma once

#include <array>

#include "csrc/common/arrays.h"
#include "mlx/fast.h"
#include "mlx/primitives.h"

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

// Evaluates a primitive that `fast::cuda_kernel` made, in the middle of another
// op's evaluation.
//
// Assumes (MLX 0.32.4 to 0.32.5; test: chunks_in_float32) that the primitive
// can be evaluated outside the graph, on any arrays, and allocates the outputs.
// That test needs a GPU for this.
void run_now(mx::Primitive& kernel, const Arrays& inputs, Arrays& outputs);

// The one kind of argument that such a kernel gets by value is an input's shape
// or strides. Anything else would lie in managed memory, and take registers.
using ByValue = std::array<int64_t, 10>;

// Makes an input with these strides. Its memory is one byte that all share.
//
// Assumes (MLX 0.32.4 to 0.32.5; test: chunks_in_float32) that MLX passes the
// strides on unchanged. That test needs a GPU for this.
mx::array in_strides(const ByValue& values);

} // namespace mlx_losses::cuda
