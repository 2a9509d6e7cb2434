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

mx::array
after(const mx::array& x, Arrays earlier, bool waits, mx::Stream stream) {
  earlier.insert(earlier.begin(), x);
  if (!waits || earlier.size() == 1) {
    return Identity::make(
        std::make_shared<Identity>(stream), std::move(earlier));
  }
  mx::array result =
      Identity::make(std::make_shared<After>(stream), std::move(earlier));
  for (int i = 0; i < kIdleNodes; ++i) {
    result = identity_of(result, stream);
  }
  return result;
}

// These inputs overfill the queue of MLX's search before it comes to `end`. So
// it puts `end` off until the queue is empty, and then follows nothing else.
mx::array uninterrupted(const mx::array& end, mx::Stream stream) {
  const mx::array zero(0);
  Arrays inputs;
  for (int i = 0; i < kSearchWidth; ++i) {
    inputs.push_back(identity_of(zero, stream));
  }
  inputs.push_back(end);
  return after(zero, std::move(inputs), false, stream);
}

} // namespace mlx_losses
