#include "csrc/pacing.h"

#include "csrc/arrays.h"
#include "csrc/launch.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/scheduler.h"

namespace mlx_losses {
namespace {

// Waiting inside `eval` would commit a command buffer that MLX still uses. But
// after each op, if over 10 tasks are unfinished, MLX itself commits its work
// and waits for one. So a node claims that many tasks until the device gets to
// it, and a few idle nodes let MLX wait out the real tasks ahead of it.
constexpr int kClaimedTasks = 11;
constexpr int kIdleNodes = 6;

void hold_until_done(mx::Stream stream) {
  for (int i = 0; i < kClaimedTasks; ++i) {
    mx::scheduler::notify_new_task(stream);
  }
  when_done(stream, [stream] {
    for (int i = 0; i < kClaimedTasks; ++i) {
      mx::scheduler::notify_task_completion(stream);
    }
  });
}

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
      hold_until_done(stream());
      // MLX would keep them until this node has run, and a running sum that
      // anything keeps is copied instead of updated.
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

  const char* name() const override {
    return "After";
  }
};

} // namespace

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
