// A program that runs the CUDA launcher without a GPU. It defines what the
// launcher takes from MLX's CUDA build, and prints what a kernel would get.

#include <cstring>
#include <iostream>
#include <set>

#include "csrc/backend/geometry.h"
#include "csrc/backend/launch.h"
#include "csrc/mlx_internals/cuda.h"

using namespace mlx_losses;

namespace mlx::core {

// Those that the encoder was told of, since the last launch.
std::set<const void*> written;

struct Kernel : Primitive {
  int blocks;

  Kernel(Stream stream, int blocks) : Primitive(stream), blocks(blocks) {}

  DEFINE_NAME(Kernel)

  void eval_cpu(const Arrays&, Arrays&) override {}

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    const array& head = inputs.at(kBufferCount);
    std::vector<int64_t> bits(head.strides().begin(), head.strides().end());
    for (int64_t stride : inputs.at(kBufferCount + 1).strides()) {
      bits.push_back(stride);
    }
    Params params;
    std::memcpy(&params, bits.data(), sizeof params);

    std::string allocates, reuses;
    for (int buffer = kResult; buffer < kBufferCount; ++buffer) {
      array& output = outputs.at(buffer - kResult);
      output.set_data(allocator::malloc(output.nbytes()));
      const void* given = inputs[buffer].data<void>();
      const std::string name = std::string(" ") + kBuffers[buffer].name;
      if (given != head.data<void>()) {
        reuses += written.contains(given) ? name : " an undeclared buffer";
      } else if (output.nbytes() > 1) {
        allocates += name;
      }
    }
    written.clear();
    std::cout << (params.grid_width == blocks ? blocks : -1) << " blocks, "
              << params.rows << " rows, stage " << params.stage << "; allocates"
              << allocates << "; reuses" << reuses << "\n";
  }
};

fast::CustomKernelFunction fast::cuda_kernel(
    const std::string& name,
    const std::vector<std::string>&,
    const std::vector<std::string>&,
    const std::string&,
    const std::string&,
    bool,
    int) {
  return [name](
             auto inputs,
             auto shapes,
             auto types,
             auto grid,
             auto block,
             auto...) {
    std::cout << "text of " << name << "\n";
    const int blocks = std::get<0>(grid) / std::get<0>(block);
    const auto kernel =
        std::make_shared<Kernel>(default_stream(Device::cpu), blocks);
    return array::make_arrays(shapes, types, kernel, inputs);
  };
}

void cu::CommandEncoder::set_output_array(const array& output) {
  written.insert(output.data<void>());
}

void cu::CommandEncoder::add_completed_handler(std::function<void()>) {}

void cu::CommandEncoder::commit() {}

cu::CommandEncoder& cu::get_command_encoder(Stream) {
  static CommandEncoder encoder;
  return encoder;
}

} // namespace mlx::core

void launch(int rows, int classes, bool in_place) {
  Launch launch{
      "cross_entropy", mx::float32, {}, split_rows(rows, classes, 1), {}};
  auto bind = [&](Buffer buffer) {
    launch.bind(buffer, mx::array({2}, mx::float32, nullptr, {}));
  };
  for (Buffer buffer : {kInputs, kResult, kInputsGrad}) {
    bind(buffer);
  }
  if (launch.params.stages > 1) {
    bind(kPartials);
  }
  launch.allocate(kInputs);
  if (in_place) {
    launch.arrays[kInputsGrad]->copy_shared_buffer(*launch.arrays[kInputs]);
  }
  gpu::launch(launch, mx::default_stream(mx::Device::cpu));
}

int main() {
  launch(1000, 32000, false);
  launch(1001, 32000, true);
  launch(1, kLongestWholeRow + 1, false);
}
