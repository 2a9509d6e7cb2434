// Stands in for MLX's header, so that the real Metal launcher runs on Linux.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "mlx/array.h"
#include "mlx/stream.h"

namespace MTL {

struct Size {
  size_t width, height, depth;
};

struct Library {
  std::string name;
};

struct ComputePipelineState {
  std::string library;
  size_t maxTotalThreadsPerThreadgroup() const;
};

struct CommandBuffer;
using HandlerFunction = std::function<void(CommandBuffer*)>;

// Every dispatch is done before it returns.
struct CommandBuffer {
  void addCompletedHandler(const HandlerFunction& handler) {
    handler(this);
  }
};

} // namespace MTL

namespace mlx::core::metal {

struct Device {
  MTL::Library* get_library(
      const std::string& name,
      const std::function<std::string()>& source);
  MTL::ComputePipelineState* get_kernel(
      const std::string& name,
      MTL::Library* library);
};

class CommandEncoder {
 public:
  void set_compute_pipeline_state(MTL::ComputePipelineState* pipeline);
  void set_input_array(const array& input, int index);
  void set_output_array(array& output, int index);
  void add_temporary(array temporary);
  void dispatch_threadgroups(MTL::Size grid, MTL::Size group);

  MTL::CommandBuffer* get_command_buffer() {
    return &command_buffer_;
  }

  template <typename T>
  void set_bytes(const T& value, int index) {
    bind({const_cast<T*>(&value), sizeof value, 0, false}, index);
  }

 private:
  struct Binding {
    void* data;
    size_t size;
    size_t offset;
    bool written;
  };

  MTL::CommandBuffer command_buffer_;
  std::string library_;
  std::map<int, Binding> bindings_;

  void bind(Binding binding, int index);
};

Device& device(mlx::core::Device);
CommandEncoder& get_command_encoder(Stream);

} // namespace mlx::core::metal
