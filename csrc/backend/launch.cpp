#include "csrc/backend/launch.h"

#include <atomic>

namespace mlx_losses {
namespace {

std::atomic<Launcher*> cpu_replacement;

} // namespace

void mlx_losses_emulate_gpu(Launcher* emulated_gpu) {
  cpu_replacement = emulated_gpu;
}

void when_done(mx::Stream stream, std::function<void()> task) {
  (stream.device == mx::Device::gpu ? gpu::when_done : cpu::when_done)(
      stream, std::move(task));
}

void run(Launch launch, mx::Stream stream) {
  Launcher* on_gpu =
      stream.device == mx::Device::gpu ? gpu::launch : cpu_replacement.load();
  if (!on_gpu) {
    return cpu::launch(std::move(launch), stream);
  }
  const std::string kernel = launch.kernel;
  try {
    on_gpu(std::move(launch), stream);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(
        "[mlx_losses] The GPU could not run " + kernel +
        ". Run `mlx_losses check`, which switches a failing kernel off, or "
        "set MLX_LOSSES_NO_KERNELS=1. The cause:\n" +
        error.what());
  }
}

} // namespace mlx_losses
