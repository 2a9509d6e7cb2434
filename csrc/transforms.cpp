// FusedLoss under MLX's transforms. First derivatives and vmap stay on the
// kernel; jvp and higher derivatives differentiate the plain formula.

#include "mlx/transforms.h"

#include "csrc/fusion.h"
#include "csrc/params.h"
#include "csrc/primitive.h"
#include "mlx/ops.h"

namespace mlx_losses {
namespace {

Arrays pick(const Arrays& arrays, const std::vector<int>& positions) {
  Arrays picked;
  for (int position : positions) {
    picked.push_back(arrays[position]);
  }
  return picked;
}

Arrays replace(
    Arrays arrays,
    const std::vector<int>& positions,
    const Arrays& values) {
  for (size_t i = 0; i < positions.size(); ++i) {
    arrays[positions[i]] = values[i];
  }
  return arrays;
}

// What the primitive computes, in plain ops.
Arrays plain_outputs(
    const Loss& loss,
    const std::vector<int>& wanted,
    const Arrays& operands,
    mx::Stream stream) {
  auto formula = [&](const Arrays& moving) {
    const Arrays all = replace(operands, wanted, moving);
    return Arrays{
        loss.formula(all[kInputs], all[kTargets], loss.options, stream)};
  };
  if (wanted.empty()) {
    return formula({});
  }
  auto [outputs, gradients] =
      mx::vjp(formula, pick(operands, wanted), {operands[kCotangent]});
  outputs.insert(outputs.end(), gradients.begin(), gradients.end());
  return outputs;
}

} // namespace

Arrays FusedLoss::vjp(
    const Arrays& operands,
    const Arrays& cotangents,
    const std::vector<int>& argnums,
    const Arrays& outputs) {
  // An unused output's cotangent is zero, and 0 * inf would poison the rest.
  std::vector<int> used{0};
  for (size_t i = 1; i < cotangents.size(); ++i) {
    if (!fusion::is_absent(cotangents[i])) {
      used.push_back(i);
    }
  }
  if (used.size() == 1) {
    return first_derivatives(operands, cotangents[0], argnums, outputs);
  }
  if (fusion::is_absent(cotangents[0])) {
    used.erase(used.begin());
  }
  auto used_outputs = [&](const Arrays& moving) {
    const Arrays all = replace(operands, argnums, moving);
    return pick(plain_outputs(loss_, wanted_, all, stream()), used);
  };
  return mx::vjp(used_outputs, pick(operands, argnums), pick(cotangents, used))
      .second;
}

Arrays FusedLoss::first_derivatives(
    const Arrays& operands,
    const mx::array& cotangent,
    std::vector<int> argnums,
    const Arrays& outputs) {
  const mx::Stream s = stream();
  const mx::array& loss = outputs[0];
  if (wanted_.empty() && fusion::can_wait_for(loss, cotangent)) {
    // The loss holds this primitive, which must outlive the call.
    const auto self = loss.primitive_ptr();
    return fusion::add_gradients(
        loss,
        std::make_shared<FusedLoss>(s, loss_, argnums),
        mx::contiguous(cotangent, false, s),
        argnums);
  }

  // An outer pass may ask about the cotangent that an inner one appended.
  const bool asks_for_cotangent = argnums.back() == kCotangent;
  Arrays gradients;
  if (asks_for_cotangent) {
    argnums.pop_back();
  }
  if (!argnums.empty()) {
    gradients = make(
        loss_, {operands[kInputs], operands[kTargets], cotangent}, argnums, s);
    gradients.erase(gradients.begin());
  }
  if (asks_for_cotangent) {
    gradients.push_back(mx::zeros_like(cotangent, s));
    fusion::divert_gradient(outputs, kCotangent, s);
  }
  return gradients;
}

Arrays FusedLoss::jvp(
    const Arrays& operands,
    const Arrays& tangents,
    const std::vector<int>& argnums) {
  auto all_outputs = [&](const Arrays& moving) {
    return plain_outputs(
        loss_, wanted_, replace(operands, argnums, moving), stream());
  };
  return mx::jvp(all_outputs, pick(operands, argnums), tangents).second;
}

// Leading axes are rows already, so the mapped axis becomes one more of them.
std::pair<Arrays, std::vector<int>> FusedLoss::vmap(
    const Arrays& operands,
    const std::vector<int>& axes) {
  const size_t mapped =
      std::max_element(axes.begin(), axes.end()) - axes.begin();
  const int batch = operands[mapped].shape(axes[mapped]);
  Arrays batched;
  for (size_t i = 0; i < operands.size(); ++i) {
    mx::Shape shape = operands[i].shape();
    shape.insert(shape.begin(), batch);
    batched.push_back(
        axes[i] < 0 ? mx::broadcast_to(operands[i], shape, stream())
                    : mx::moveaxis(operands[i], axes[i], 0, stream()));
  }
  return {
      make(loss_, batched, wanted_, stream()),
      std::vector<int>(1 + wanted_.size(), 0)};
}

} // namespace mlx_losses
