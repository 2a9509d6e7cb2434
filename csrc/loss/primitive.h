// The one MLX primitive behind every kernel.
#pragma once

#include "csrc/backend/launch.h"
#include "csrc/common/arrays.h"
#include "csrc/common/loss_call.h"
#include "mlx/primitives.h"

namespace mlx_losses {

// Without gradients: (the call's operands...) -> (result)
// With them: (the call's operands..., cotangent) -> (result, gradients...)
//
// It has no `is_equivalent`: where compile merges equal nodes, it corrupts its
// tape if a merged node's sibling is an output.
class FusedLoss : public mx::Primitive {
 public:
  // `wanted` lists those of kInputs and kTargets whose gradients are outputs.
  FusedLoss(mx::Stream stream, const LossCall& call, std::vector<int> wanted)
      : Primitive(stream), call_(call), wanted_(std::move(wanted)) {}

  static Arrays make(
      const LossCall& call,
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

  const LossCall& call() const {
    return call_;
  }

  const char* name() const override {
    return "FusedLoss";
  }

 private:
  LossCall call_;
  std::vector<int> wanted_;

  // Which buffer the node's input at `position` is.
  Buffer buffer_of(size_t position) const {
    return position < call_.operands.size() ? call_.operands[position]
                                            : kCotangent;
  }

  // Describes the launch for a result that is not empty, without its arrays.
  Launch describe(const Arrays& operands, const mx::array& result) const;

  // Binds the arrays to a launch. Gives none if there is nothing to compute.
  std::optional<Launch> prepare(const Arrays& operands, Arrays& outputs) const;

  // Computes the same outputs from the reference formula.
  Arrays by_reference(const Arrays& operands);

  Arrays first_derivatives(
      const Arrays& operands,
      const mx::array& cotangent,
      std::vector<int> argnums,
      const Arrays& outputs);
};

struct KernelCounts {
  int loss_only;
  int with_gradients;
  int in_place; // Gradients that were written over their operand.
};

// Counts the kernels that have run since the last call, for checks and tests.
KernelCounts take_kernel_counts();

} // namespace mlx_losses
