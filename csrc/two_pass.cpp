#include "csrc/two_pass.h"

#include "csrc/arrays.h"
#include "csrc/fusion.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace mlx_losses {
namespace {

// (operands..., value) -> value
class TwoPass : public mx::UnaryPrimitive {
 public:
  TwoPass(mx::Stream stream, Passes passes)
      : UnaryPrimitive(stream), passes_(std::move(passes)) {}

  static mx::array make(Passes passes, Arrays inputs, mx::Stream stream) {
    const mx::array value = inputs.back() =
        mx::stop_gradient(inputs.back(), stream);
    return mx::array(
        value.shape(),
        value.dtype(),
        std::make_shared<TwoPass>(stream, std::move(passes)),
        std::move(inputs));
  }

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    output.copy_shared_buffer(inputs.back());
  }

  void eval_gpu(const Arrays& inputs, mx::array& output) override {
    eval_cpu(inputs, output);
  }

  Arrays vjp(
      const Arrays& inputs,
      const Arrays& cotangents,
      const std::vector<int>& argnums,
      const Arrays& outputs) override {
    const bool gives_value = fusion::can_wait_for(outputs[0], cotangents[0]);
    const Arrays results = passes_.backward(
        operands_of(inputs), cotangents[0], argnums, gives_value);
    if (gives_value) {
      fusion::replace_last_input(
          outputs[0], mx::stop_gradient(results[0], stream()));
    }
    return {results.begin() + 1, results.end()};
  }

  Arrays jvp(
      const Arrays& inputs,
      const Arrays& tangents,
      const std::vector<int>& argnums) override {
    auto forward = [&](const Arrays& moving) {
      return Arrays{
          passes_.forward(replace(operands_of(inputs), argnums, moving))};
    };
    return mx::jvp(forward, pick(inputs, argnums), tangents).second;
  }

  // One node for each slice, since the passes know one shape.
  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    const int slices = batch_size(inputs, axes);
    if (slices == 0) {
      return {{batch_first(inputs.back(), axes.back(), 0, stream())}, {0}};
    }
    Arrays values;
    for (int slice = 0; slice < slices; ++slice) {
      Arrays own = inputs;
      for (size_t i = 0; i < own.size(); ++i) {
        if (axes[i] >= 0) {
          own[i] = take_slice(own[i], slice, axes[i]);
        }
      }
      values.push_back(make(passes_, std::move(own), stream()));
    }
    return {{mx::stack(values, stream())}, {0}};
  }

  std::vector<mx::Shape> output_shapes(const Arrays&) override {
    throw std::invalid_argument(
        "[mlx_losses] A linear loss cannot be compiled with shapeless=True.");
  }

  const char* name() const override {
    return "TwoPass";
  }

 private:
  Passes passes_;

  // `mx::take` refuses an empty array.
  mx::array take_slice(const mx::array& array, int slice, int axis) {
    if (array.size() > 0) {
      return mx::take(array, slice, axis, stream());
    }
    mx::Shape shape = array.shape();
    shape.erase(shape.begin() + axis);
    return mx::reshape(array, shape, stream());
  }

  static Arrays operands_of(const Arrays& inputs) {
    return {inputs.begin(), inputs.end() - 1};
  }
};

} // namespace

mx::array two_pass(const Passes& passes, Arrays operands, mx::Stream stream) {
  operands.push_back(passes.forward(operands));
  return TwoPass::make(passes, std::move(operands), stream);
}

} // namespace mlx_losses
