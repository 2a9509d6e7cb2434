#include "csrc/pacing.h"

#include "csrc/arrays.h"
#include "csrc/scheduler.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mlx_losses {
namespace {

// MLX waits for one task after each node. These let it wait out all the tasks
// that can be ahead of a hold, those of the last hold included.
constexpr int kIdleNodes = kMostActiveTasks;

// The identity of its first input. `mx::depends` has no vmap or jvp.
class After : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;

  static mx::array make(Arrays inputs, mx::Stream stream) {
    for (size_t i = 1; i < inputs.size(); ++i) {
      inputs[i] = mx::stop_gradient(inputs[i], stream);
    }
    return mx::array(
        inputs[0].shape(),
        inputs[0].dtype(),
        std::make_shared<After>(stream),
        inputs);
  }

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    output.copy_shared_buffer(inputs[0]);
    if (inputs.size() > 1) {
      // MLX keeps an op's result alive only through what consumes it, which may
      // be this node alone. It would keep these past the hold's end, and a
      // running sum that anything keeps is copied instead of updated.
      hold_until_done(stream(), std::span(inputs).subspan(1));
      output.inputs().erase(output.inputs().begin() + 1, output.inputs().end());
    }
  }

  void eval_gpu(const Arrays& inputs, mx::array& output) override {
    eval_cpu(inputs, output);
  }

  Arrays vjp(
      const Arrays&,
      const Arrays& cotangents,
      const std::vector<int>&,
      const Arrays&) override {
    return cotangents;
  }

  Arrays jvp(const Arrays&, const Arrays& tangents, const std::vector<int>&)
      override {
    return tangents;
  }

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    // MLX expects the result to be mapped if any input is.
    Arrays mapped = inputs;
    mapped[0] =
        batch_first(inputs[0], axes[0], batch_size(inputs, axes), stream());
    return {{make(mapped, stream())}, {0}};
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return {inputs[0].shape()};
  }

  const char* name() const override {
    return "After";
  }
};

class Unmappable : public After {
 public:
  Unmappable(mx::Stream stream, std::string message)
      : After(stream), message_(std::move(message)) {}

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays&,
      const std::vector<int>&) override {
    throw std::invalid_argument(message_);
  }

 private:
  std::string message_;
};

} // namespace

mx::array
refuse_vmap(const mx::array& x, std::string message, mx::Stream stream) {
  auto primitive = std::make_shared<Unmappable>(stream, std::move(message));
  return mx::array(x.shape(), x.dtype(), primitive, {x});
}

mx::array after(const mx::array& x, Arrays earlier, mx::Stream stream) {
  const int idle_nodes = earlier.empty() ? 0 : kIdleNodes;
  earlier.insert(earlier.begin(), x);
  mx::array result = After::make(std::move(earlier), stream);
  for (int i = 0; i < idle_nodes; ++i) {
    result = After::make({result}, stream);
  }
  return result;
}

} // namespace mlx_losses
