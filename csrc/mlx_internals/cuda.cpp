#include "csrc/mlx_internals/cuda.h"

#include "mlx/primitives.h"
#include "mlx/version.h"

namespace mlx_losses::cuda {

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

mx::array run_now(
    const mx::fast::CustomKernelFunction& kernel,
    const Arrays& inputs,
    const mx::Shape& shape,
    std::tuple<int, int, int> threads,
    int threads_per_block,
    mx::Stream stream) {
  auto outputs = kernel(
      inputs,
      {shape},
      {mx::uint8},
      threads,
      {threads_per_block, 1, 1},
      {},
      std::nullopt,
      false,
      stream);
  outputs[0].primitive().eval_gpu(inputs, outputs);
  outputs[0].detach();
  return outputs[0];
}

void allocate(mx::array& array, mx::Stream stream) {
  static const auto nothing =
      mx::fast::cuda_kernel("mlx_losses_allocate", {}, {"bytes"}, "");
  mx::Shape shape = array.shape();
  shape.push_back(array.itemsize());
  const mx::array bytes = run_now(nothing, {}, shape, {1, 1, 1}, 1, stream);
  array.copy_shared_buffer(
      bytes, array.strides(), {true, true, array.ndim() <= 1}, array.size());
}

} // namespace mlx_losses::cuda
