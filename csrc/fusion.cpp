#include "csrc/fusion.h"

#include <unordered_set>

#include "csrc/graph.h"
#include "csrc/ownership.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mlx_losses::fusion {
namespace {

// An unbounded search would be quadratic in a loop of losses.
constexpr size_t kSearchBudget = 256;
constexpr size_t kFenceSize = 32;

// Marks `start`'s nearest pending ancestors as seen, breadth first. Returns
// false if there were more than `budget`.
bool visit_ancestors(
    const mx::array& start,
    size_t budget,
    std::unordered_set<std::uintptr_t>& seen) {
  std::vector<const mx::array*> queue{&start};
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const auto& input : queue[i]->inputs()) {
      if (is_pending(input) && seen.insert(input.id()).second) {
        queue.push_back(&input);
      }
    }
    if (queue.size() > budget) {
      return false;
    }
  }
  return true;
}

} // namespace

bool can_wait_for(const mx::array& loss, const mx::array& cotangent) {
  if (!is_pending(loss)) {
    return false;
  }
  // The loss's own ancestors cannot need it. Marking the nearest keeps the
  // search out of the model.
  std::unordered_set<std::uintptr_t> seen{cotangent.id()};
  visit_ancestors(loss, kFenceSize, seen);
  return visit_ancestors(cotangent, kSearchBudget, seen) &&
      !seen.contains(loss.id());
}

Arrays add_gradients(
    mx::array loss,
    const std::shared_ptr<mx::Primitive>& fused,
    const mx::array& cotangent,
    const std::vector<int>& wanted) {
  loss.primitive_ptr() = fused;
  loss.inputs().push_back(cotangent);
  Arrays outputs{loss};
  for (int operand : wanted) {
    const auto& like = loss.inputs()[operand];
    outputs.emplace_back(like.shape(), like.dtype(), fused, loss.inputs());
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    Arrays siblings = outputs;
    siblings.erase(siblings.begin() + i);
    outputs[i].set_siblings(std::move(siblings), i);
    // MLX has just cleared this flag. Without it, an evaluation under an outer
    // grad would detach the node, and the outer gradient would silently be 0.
    outputs[i].set_tracer(true);
  }
  return {outputs.begin() + 1, outputs.end()};
}

void replace_last_inputs(const Arrays& outputs, const Arrays& inputs) {
  for (mx::array output : outputs) {
    std::ranges::copy(inputs, output.inputs().end() - inputs.size());
  }
}

bool is_absent(const mx::array& cotangent) {
  if (!is_made_by(cotangent, "Full")) {
    return false;
  }
  const mx::array* value = &cotangent.inputs()[0];
  while (is_made_by(*value, "Broadcast") || is_made_by(*value, "AsType")) {
    value = &value->inputs()[0];
  }
  if (value->size() != 1 || value->has_primitive() || !value->is_available()) {
    return false;
  }
  const char* bytes = value->data<char>();
  return std::all_of(
      bytes, bytes + value->itemsize(), [](char byte) { return byte == 0; });
}

void divert_gradient(const Arrays& outputs, int operand, mx::Stream stream) {
  // A new copy is not on the tape that the pass is working through.
  const mx::array copy = mx::copy(outputs[0].inputs()[operand], stream);
  for (mx::array output : outputs) {
    output.inputs()[operand] = copy;
  }
}

bool is_donatable(const Arrays& operands, int operand, Arrays& outputs) {
  // Each output holds the operands in a list of its own, of which `operands` is
  // one. Ask with the other lists' references set aside.
  auto set_other_lists = [&](const mx::array& value) {
    for (auto& output : outputs) {
      if (&output.inputs() != &operands) {
        output.inputs()[operand] = value;
      }
    }
  };
  set_other_lists(operands.back());
  // Before 0.32.4, MLX would donate borrowed memory too.
  const bool donatable = operands[operand].size() > 0 &&
      operands[operand].is_donatable() && owns_memory(operands[operand]);
  set_other_lists(operands[operand]);
  return donatable;
}

} // namespace mlx_losses::fusion
