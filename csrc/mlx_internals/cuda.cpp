#include "csrc/mlx_internals/cuda.h"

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

void run_now(mx::Primitive& kernel, const Arrays& inputs, Arrays& outputs) {
  kernel.eval_gpu(inputs, outputs);
}

mx::array in_strides(const ByValue& values) {
  // Never freed, as MLX's allocator may be gone by the time of exit.
  static const auto* byte = new mx::array(uint8_t{0});
  mx::array carrier(mx::Shape(values.size(), 1), mx::uint8, nullptr, {});
  carrier.copy_shared_buffer(
      *byte, mx::Strides(values.begin(), values.end()), byte->flags(), 1);
  return carrier;
}

} // namespace mlx_losses::cuda
