#include "csrc/chunking/after.h"

#include "csrc/backend/launch.h"
#include "csrc/mlx_internals/graph_edits.h"
#include "csrc/mlx_internals/identity.h"
#include "csrc/mlx_internals/scheduler.h"

namespace mlx_losses {
namespace {

// MLX waits for one task after each node. These let it wait out all the tasks
// that can be ahead of a hold, those of the last hold included.
constexpr int kIdleNodes = kMostActiveTasks;

// Gives its first input, and has MLX wait until the others are computed.
class After : public Identity {
 public:
  using Identity::Identity;

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    Identity::eval_cpu(inputs, output);
    // MLX keeps an op's result alive only through what consumes it, which may
    // be this node alone. But it would keep these past the hold's end, and a
    // running sum that anything keeps is copied instead of updated.
    hold_until_done(stream(), std::span(inputs).subspan(1), when_done);
    release_later_inputs(output);
  }

  const char* name() const override {
    return "After";
  }

 private:
  std::shared_ptr<Identity> another() override {
    return std::make_shared<After>(stream());
  }
};

} // namespace

mx::array after(const mx::array& x, Arrays earlier, mx::Stream stream) {
  if (earlier.empty()) {
    return identity_of(x, stream);
  }
  earlier.insert(earlier.begin(), x);
  mx::array result =
      Identity::make(std::make_shared<After>(stream), std::move(earlier));
  for (int i = 0; i < kIdleNodes; ++i) {
    result = identity_of(result, stream);
  }
  return result;
}

} // namespace mlx_losses
