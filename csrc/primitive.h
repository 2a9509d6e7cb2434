#pragma once

#include "csrc/launch.h"
#include "csrc/loss.h"
#include "mlx/primitives.h"

namespace mlx_losses {

// The one primitive behind every kernel.
//
//   without gradients: (the loss's operands...) -> (loss)
//   with them: (the loss's operands..., cotangent) -> (loss, gradients...)
//
// It has no `is_equivalent`: compile's merging of twin nodes corrupts its tape
// when a merged node's sibling is an output.
class FusedLoss : public mx::Primitive {
 public:
  // `wanted` lists the operands, 0 and 1, whose gradients are outputs.
  FusedLoss(mx::Stream stream, const Loss& loss, std::vector<int> wanted)
      : Primitive(stream), loss_(loss), wanted_(std::move(wanted)) {}

  static Arrays make(
      const Loss& loss,
      Arrays operands,
      const std::vector<int>& wanted,
      mx::Stream stream);

  void eval_cpu(const Arrays& operands, Arrays& outputs) override;
  void eval_gpu(const Arrays& operands, Arrays& outputs) override;

  Arrays vjp(
      const Arrays& operands,
      const Arrays& cotangents,
      const std::vector<int>& argnums,
      const Arrays& outputs) override;

  Arrays jvp(
      const Arrays& operands,
      const Arrays& tangents,
      const std::vector<int>& argnums) override;

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& operands,
      const std::vector<int>& axes) override;

  std::vector<mx::Shape> output_shapes(const Arrays& operands) override;

  // The kernel, its types and its shape, for a loss that is not empty.
  Launch describe(const Arrays& operands, const mx::array& loss) const;

  const char* name() const override {
    return "FusedLoss";
  }

 private:
  Loss loss_;
  std::vector<int> wanted_;

  // Which buffer of a launch an operand is.
  Slot slot_of(size_t operand, const Arrays& operands) const {
    const bool is_cotangent =
        !wanted_.empty() && operand == operands.size() - 1;
    return is_cotangent ? kCotangent : Slot(operand);
  }

  // Nothing if there is nothing to compute.
  std::optional<Launch> prepare(const Arrays& operands, Arrays& outputs) const;

  // The same outputs, from plain ops.
  Arrays in_plain_ops(const Arrays& operands);

  Arrays first_derivatives(
      const Arrays& operands,
      const mx::array& cotangent,
      std::vector<int> argnums,
      const Arrays& outputs);
};

// Describes each launch that evaluating `result` would make.
std::vector<Launch> launches_under(const mx::array& result);

// How many kernels have run since the last call, for tests and the benchmark.
struct KernelCounts {
  int loss_only;
  int with_gradients;
  int in_place; // Gradients that were written over their operand.
};

KernelCounts take_kernel_counts();

} // namespace mlx_losses
