// The stand-in for MLX's Metal encoder. It sends each dispatch to a device
// process, and holds the launcher to Metal's rules.

#include <unistd.h>

#include <cstring>
#include <mutex>

#include "csrc/backend/launch.h"
#include "mlx/backend/metal/device.h"
#include "tests/support/emulator/dispatch.h"

namespace {

int to_device, from_device, thread_limit;
std::string compiler_error;

void demand(bool condition, const std::string& fault) {
  if (!condition) {
    throw std::runtime_error("emulator: " + fault);
  }
}

template <typename Transfer>
void transfer_all(Transfer transfer, int pipe, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        transfer(pipe, static_cast<char*>(data) + done, size - done);
    demand(count > 0, "the device stopped");
    done += count;
  }
}

} // namespace

size_t MTL::ComputePipelineState::maxTotalThreadsPerThreadgroup() const {
  return thread_limit;
}

namespace mlx::core::metal {

MTL::Library* Device::get_library(
    const std::string& name,
    const std::function<std::string()>& source) {
  // MLX caches libraries by name alone.
  static std::map<std::string, std::string> sources;
  demand(
      sources.emplace(name, source()).first->second == source(),
      "two libraries share the name " + name);
  demand(compiler_error.empty(), compiler_error);
  static MTL::Library library;
  library = {name};
  return &library;
}

MTL::ComputePipelineState* Device::get_kernel(
    const std::string& name,
    MTL::Library* library) {
  demand(name == "run_loss", "there is no kernel " + name);
  static MTL::ComputePipelineState pipeline;
  pipeline = {library->name};
  return &pipeline;
}

void CommandEncoder::set_compute_pipeline_state(
    MTL::ComputePipelineState* pipeline) {
  library_ = pipeline->library;
}

void CommandEncoder::bind(Binding binding, int index) {
  demand(index < emulator::kMaxBuffers, "too many buffers");
  demand(binding.size > 0, "an empty array has no buffer");
  bindings_[index] = binding;
}

void CommandEncoder::set_input_array(const array& input, int index) {
  bind(
      {const_cast<void*>(input.data<void>()),
       input.nbytes(),
       size_t(input.offset()),
       false},
      index);
}

void CommandEncoder::set_output_array(array& output, int index) {
  set_input_array(output, index);
  bindings_[index].written = true;
}

void CommandEncoder::add_temporary(array) {}

void CommandEncoder::dispatch_threadgroups(MTL::Size grid, MTL::Size group) {
  demand(
      group.width <= size_t(thread_limit) &&
          group.height * group.depth * grid.depth == 1,
      "bad grid");
  emulator::Dispatch dispatch{
      {},
      unsigned(grid.width),
      unsigned(grid.height),
      unsigned(group.width),
      0,
      {},
      {}};
  library_.copy(dispatch.library, sizeof dispatch.library - 1);
  std::fill_n(dispatch.block_at, emulator::kMaxBuffers, -1);

  // MLX orders dispatches by what each one binds, so each must bind anew.
  std::vector<Binding> blocks;
  for (const auto& [index, binding] : std::exchange(bindings_, {})) {
    size_t at = 0;
    while (
        at < blocks.size() &&
        (blocks[at].data != binding.data || blocks[at].size != binding.size)) {
      ++at;
    }
    if (at == blocks.size()) {
      blocks.push_back(binding);
      dispatch.blocks[dispatch.block_count++] = {
          binding.size, binding.offset % 16};
    }
    blocks[at].written |= binding.written;
    dispatch.block_at[index] = at;
  }

  transfer_all(write, to_device, &dispatch, sizeof dispatch);
  for (const Binding& block : blocks) {
    transfer_all(write, to_device, block.data, block.size);
  }
  for (const Binding& block : blocks) {
    std::vector<char> result(block.size);
    transfer_all(read, from_device, result.data(), block.size);
    if (block.written) {
      std::memcpy(block.data, result.data(), block.size);
    }
    demand(
        !std::memcmp(block.data, result.data(), block.size),
        "the kernel wrote to an input");
  }
}

Device& device(mlx::core::Device) {
  static Device device;
  return device;
}

CommandEncoder& get_command_encoder(Stream) {
  static CommandEncoder encoder;
  return encoder;
}

} // namespace mlx::core::metal

extern "C" {

void connect_device(int input, int output, int limit, const char* error) {
  to_device = input, from_device = output, thread_limit = limit,
  compiler_error = error;
}

// Takes the place of the CPU's launcher.
void launch_emulated(mlx_losses::Launch launch, mlx::core::Stream stream) {
  static std::mutex one_at_a_time;
  std::lock_guard lock(one_at_a_time);
  mlx::core::synchronize(stream);
  // A recycled buffer may still hold the right answer.
  for (int buffer = 0; buffer < mlx_losses::kBufferCount; ++buffer) {
    if (auto& array = launch.arrays[buffer]; launch.allocate(buffer)) {
      std::memset(array->data<void>(), 0xff, array->nbytes());
    }
  }
  mlx_losses::gpu::launch(std::move(launch), stream);
}
}
