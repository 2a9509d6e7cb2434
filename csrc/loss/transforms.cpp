// FusedLoss under MLX's transforms. First derivatives and vmap stay on the
// kernel; jvp and higher derivatives differentiate the reference formula.

#include "mlx/transforms.h"

#include "csrc/loss/primitive.h"
#include "csrc/mlx_internals/graph.h"
#include "csrc/mlx_internals/graph_edits.h"
#include "csrc/mlx_internals/merging.h"
#include "csrc/mlx_internals/nested.h"
#include "csrc/reference/formulas.h"
#include "mlx/ops.h"

namespace mlx_losses {

Arrays FusedLoss::by_reference(const Arrays& operands) {
  if (wanted_.empty()) {
    return {reference::apply(call_, operands, stream())};
  }
  const Arrays own(operands.begin(), operands.end() - 1);
  auto formula = [&](const Arrays& arrays) {
    return Arrays{reference::apply(call_, arrays, stream())};
  };
  auto [outputs, gradients] =
      nested::vjp(formula, own, wanted_, {operands.back()}, stream());
  outputs.insert(outputs.end(), gradients.begin(), gradients.end());
  return outputs;
}

Arrays FusedLoss::vjp(
    const Arrays& operands,
    const Arrays& cotangents,
    const std::vector<int>& argnums,
    const Arrays& outputs) {
  // An unused output's cotangent is zero, and 0 * inf would poison the rest.
  std::vector<int> used{0};
  for (size_t i = 1; i < cotangents.size(); ++i) {
    if (!is_absent(cotangents[i])) {
      used.push_back(i);
    }
  }
  if (used.size() == 1) {
    return first_derivatives(operands, cotangents[0], argnums, outputs);
  }
  if (is_absent(cotangents[0])) {
    used.erase(used.begin());
  }
  auto used_outputs = [&](const Arrays& arrays) {
    return pick(by_reference(arrays), used);
  };
  const auto [_, gradients] = nested::vjp(
      used_outputs, operands, argnums, pick(cotangents, used), stream());
  return prevent_merging(gradients, {operands, cotangents});
}

Arrays FusedLoss::first_derivatives(
    const Arrays& operands,
    const mx::array& cotangent,
    std::vector<int> argnums,
    const Arrays& outputs) {
  const mx::Stream s = stream();
  const mx::array& loss = outputs[0];
  if (call_.may_edit_graph && wanted_.empty() &&
      can_wait_for(loss, cotangent)) {
    // The loss holds this primitive, which must outlive the call.
    const auto self = loss.primitive_ptr();
    return add_gradients(
        loss,
        std::make_shared<FusedLoss>(s, call_, argnums),
        mx::contiguous(cotangent, false, s),
        argnums);
  }

  // An outer pass may ask about the cotangent that an inner one appended.
  const bool asks_for_cotangent = buffer_of(argnums.back()) == kCotangent;
  Arrays gradients;
  if (asks_for_cotangent) {
    argnums.pop_back();
  }
  if (!argnums.empty()) {
    Arrays own(operands.begin(), operands.end() - !wanted_.empty());
    own.push_back(cotangent);
    gradients = make(call_, std::move(own), argnums, s);
    gradients.erase(gradients.begin());
  }
  if (asks_for_cotangent) {
    gradients.push_back(mx::zeros_like(cotangent, s));
    divert_gradient(outputs, operands.size() - 1, s);
  }
  return gradients;
}

Arrays FusedLoss::jvp(
    const Arrays& operands,
    const Arrays& tangents,
    const std::vector<int>& argnums) {
  auto outputs = [&](const Arrays& arrays) { return by_reference(arrays); };
  const Arrays results =
      nested::jvp(outputs, operands, argnums, tangents, stream());
  return prevent_merging(results, {operands, tangents});
}

// Leading axes are rows already, so the mapped axis becomes one more of them.
std::pair<Arrays, std::vector<int>> FusedLoss::vmap(
    const Arrays& operands,
    const std::vector<int>& axes) {
  const std::vector<int> first_axes(1 + wanted_.size(), 0);
  const int batch = batch_size(operands, axes);
  Arrays batched;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (kBuffers[buffer_of(i)].extent == kPerClass) {
      if (axes[i] >= 0) { // A kernel has one set of class weights.
        auto formula = [&](const Arrays& each) { return by_reference(each); };
        return {mx::vmap(formula, axes)(operands), first_axes};
      }
      batched.push_back(operands[i]);
      continue;
    }
    batched.push_back(batch_first(operands[i], axes[i], batch, stream()));
  }
  return {make(call_, batched, wanted_, stream()), first_axes};
}

} // namespace mlx_losses
