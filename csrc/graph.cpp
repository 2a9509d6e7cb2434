#include "csrc/graph.h"

#include <algorithm>
#include <unordered_set>

#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace mlx_losses {
namespace {

// Floats for each element of the array that is evaluated early.
constexpr size_t kMostKeptFloats = 4;

// An input of a function that compile or vmap is tracing.
bool is_placeholder(const mx::array& array) {
  return is_pending(array) && !array.has_primitive();
}

bool is_in_transform() {
  // The mark counts only there.
  mx::array probe(0);
  probe.set_tracer(true);
  return probe.is_tracer();
}

std::vector<int> as_list(const mx::Shape& shape) {
  return {shape.begin(), shape.end()};
}

std::string mode_name(mx::QuantizationMode mode) {
  using enum mx::QuantizationMode;
  const std::map<mx::QuantizationMode, std::string> names{
      {Affine, "affine"}, {Mxfp4, "mxfp4"}, {Mxfp8, "mxfp8"}, {Nvfp4, "nvfp4"}};
  return names.at(mode);
}

template <typename Primitive>
auto state_of(const mx::Primitive& primitive) {
  return static_cast<const Primitive&>(primitive).state();
}

} // namespace

bool is_pending(const mx::array& array) {
  return array.status() == mx::array::Status::unscheduled;
}

bool is_made_by(const mx::array& array, std::string_view primitive) {
  return array.has_primitive() && array.primitive().name() == primitive;
}

bool broadcasts_constant(const mx::array& array) {
  if (!is_made_by(array, "Broadcast")) {
    return false;
  }
  // A transform holds what it differentiates, and nothing else holds this. The
  // tracer's mark would not do, as an inner transform can clear it.
  const mx::array& value = array.inputs()[0];
  return value.ndim() == 0 && mx::issubdtype(value.dtype(), mx::floating) &&
      !value.has_primitive() && value.is_available() && value.is_donatable();
}

Arrays nodes_under(Arrays results, const std::vector<Arrays>& given) {
  std::unordered_set<std::uintptr_t> seen;
  for (const Arrays& arrays : given) {
    for (const mx::array& array : arrays) {
      seen.insert(array.id());
    }
  }
  Arrays nodes;
  for (Arrays pending = std::move(results); !pending.empty();) {
    const mx::array node = pending.back();
    pending.pop_back();
    if (node.has_primitive() && seen.insert(node.id()).second) {
      pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
      nodes.push_back(node);
    }
  }
  return nodes;
}

bool depends_on(const mx::array& array, const Arrays& others) {
  return !others.empty() &&
      std::ranges::any_of(nodes_under({array}), [&](const mx::array& node) {
        return std::ranges::count(others, node.id(), &mx::array::id) > 0;
      });
}

bool evaluate_early(const mx::array& array) {
  // MLX cuts what it evaluates out of the graph, unless that is marked as a
  // tracer. A transform may still need any float, whatever its mark says. So
  // they all stay, which must take little memory.
  const bool keeps_floats = is_in_transform();
  Arrays unmarked;
  for (const mx::array& node : nodes_under({array})) {
    if (std::ranges::any_of(node.inputs(), is_placeholder)) {
      return false;
    }
    if (keeps_floats && mx::issubdtype(node.dtype(), mx::inexact)) {
      if (is_pending(node) && node.size() > kMostKeptFloats * array.size()) {
        return false;
      }
      if (!node.is_tracer()) {
        unmarked.push_back(node);
      }
    }
  }
  std::ranges::for_each(unmarked, [](auto& node) { node.set_tracer(true); });
  mx::eval(array);
  std::ranges::for_each(unmarked, [](auto& node) { node.set_tracer(false); });
  return true;
}

bool is_shapeless() {
  // Only then does MLX add ops to broadcast arrays of equal shapes.
  const mx::array zero(0);
  return mx::broadcast_arrays({zero, zero})[0].has_primitive();
}

std::optional<Op> Op::of(const mx::array& array) {
  return is_pending(array) && array.has_primitive() ? std::optional(Op(array))
                                                    : std::nullopt;
}

std::string Op::name() const {
  return primitive_->name();
}

mx::Stream Op::stream() const {
  return primitive_->stream();
}

std::uintptr_t Op::identity() const {
  return reinterpret_cast<std::uintptr_t>(primitive_.get());
}

std::map<std::string, Op::Setting> Op::settings() const {
  const std::string op = name();
  if (op == "Slice") {
    const auto [start, _, step] = state_of<mx::Slice>(*primitive_);
    return {{"start", as_list(start)}, {"step", as_list(step)}};
  }
  if (op == "SliceUpdate") {
    const auto [_, start, stop, step] = state_of<mx::SliceUpdate>(*primitive_);
    return {{"start", as_list(start)}, {"step", as_list(step)}};
  }
  if (op == "Transpose") {
    return {{"axes", state_of<mx::Transpose>(*primitive_)}};
  }
  if (op == "Concatenate") {
    return {{"axis", state_of<mx::Concatenate>(*primitive_)}};
  }
  if (op == "Gather") {
    const auto [axes, sizes] = state_of<mx::Gather>(*primitive_);
    return {{"axes", axes}, {"sizes", as_list(sizes)}};
  }
  if (op == "AddMM") {
    const auto [alpha, beta] = state_of<mx::AddMM>(*primitive_);
    return {{"alpha", alpha}, {"beta", beta}};
  }
  if (op == "QuantizedMatmul") {
    const auto [group_size, bits, mode, transpose] =
        state_of<mx::QuantizedMatmul>(*primitive_);
    return {
        {"group_size", group_size},
        {"bits", bits},
        {"mode", mode_name(mode)},
        {"transpose", transpose}};
  }
  return {};
}

mx::array Op::apply(Arrays inputs, const std::vector<int>& shape) const {
  return mx::array(
      mx::Shape(shape.begin(), shape.end()),
      dtype_,
      primitive_,
      std::move(inputs));
}

} // namespace mlx_losses
