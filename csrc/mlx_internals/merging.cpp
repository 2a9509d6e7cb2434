#include "csrc/mlx_internals/merging.h"

#include <map>
#include <string_view>
#include <unordered_set>

#include "csrc/mlx_internals/graph.h"
#include "mlx/primitives.h"

namespace mlx_losses {
namespace {

// Whether name, result type and stream say all about a primitive. Others hold
// shapes or axes, which vmap changes in place, so two nodes must not share one.
bool can_be_shared(std::string_view primitive) {
  static const std::unordered_set<std::string_view> names{
      "Add",
      "AsType",
      "Divide",
      "Equal",
      "Exp",
      "LogicalNot",
      "Multiply",
      "Negative",
      "Select",
      "Square",
      "Subtract"};
  return names.contains(primitive);
}

} // namespace

Arrays prevent_merging(Arrays results, const std::vector<Arrays>& given) {
  using Kind = std::tuple<std::string_view, mx::Dtype::Val, int>;
  std::map<Kind, std::shared_ptr<mx::Primitive>> first_of;
  for (mx::array& node : nodes_under(results, given)) {
    auto& primitive = node.primitive_ptr();
    if (can_be_shared(primitive->name())) {
      const Kind kind{
          primitive->name(), node.dtype().val(), primitive->stream().index};
      primitive = first_of.try_emplace(kind, primitive).first->second;
    }
  }
  return results;
}

} // namespace mlx_losses
