#include "csrc/mlx_internals/graph.h"

#include <algorithm>
#include <unordered_set>

#include "mlx/primitives.h"

namespace mlx_losses {
namespace {

// An unbounded search for a cycle would be quadratic in a loop of losses.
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

// An op whose result is this many times smaller has summed its input up.
constexpr size_t kNarrowing = 8;

bool is_matmul(const mx::array& array) {
  const std::string_view name = array.primitive().name();
  return name.ends_with("Matmul") || name.ends_with("MM");
}

// The pending ops under some results, each after its inputs. A model has
// thousands, and every step reads them, so this copies no array.
struct Ops {
  std::vector<const mx::array*> nodes;
  std::unordered_map<std::uintptr_t, size_t> places;
  // The places of an input and of its user, in the order of the users.
  std::vector<std::pair<size_t, size_t>> edges;

  Ops(const Arrays& results, bool passes_matmuls) {
    struct Visit {
      const mx::array* node;
      size_t* place;
      size_t next_input;
    };
    std::vector<Visit> path;
    std::vector<size_t*> inputs; // The places of those of the nodes on `path`.
    auto enter = [&](const mx::array& x) -> size_t* {
      if (!is_pending(x) || !x.has_primitive()) {
        return nullptr;
      }
      const auto [entry, is_new] = places.try_emplace(x.id());
      if (is_new) {
        path.push_back({&x, &entry->second, 0});
      }
      return &entry->second;
    };
    for (const mx::array& result : results) {
      for (enter(result); !path.empty();) {
        const auto [node, place, next_input] = path.back();
        const bool stops = !passes_matmuls && is_matmul(*node);
        if (next_input < node->inputs().size() && !stops) {
          ++path.back().next_input;
          inputs.push_back(enter(node->inputs()[next_input]));
          continue;
        }
        *place = nodes.size();
        for (size_t i = 0; i < next_input; ++i, inputs.pop_back()) {
          if (inputs.back()) {
            edges.emplace_back(*inputs.back(), *place);
          }
        }
        nodes.push_back(node);
        path.pop_back();
      }
    }
  }

  Arrays where(const auto& is_wanted) const {
    Arrays found;
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (is_wanted(i)) {
        found.push_back(*nodes[i]);
      }
    }
    return found;
  }
};

// Lists the ops from the last matmuls up. If there is one, no other can follow
// it, and the model under it need not be searched.
Ops from_last_matmuls(const Arrays& results) {
  Ops top(results, false);
  const auto count = std::ranges::count_if(
      top.nodes, [](const mx::array* node) { return is_matmul(*node); });
  return count > 1 ? Ops(results, true) : std::move(top);
}

} // namespace

bool is_pending(const mx::array& array) {
  return array.status() == mx::array::Status::unscheduled;
}

bool is_made_by(const mx::array& array, std::string_view primitive) {
  return array.has_primitive() && array.primitive().name() == primitive;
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

Arrays ops_under(const Arrays& results) {
  return Ops(results, true).where([](size_t) { return true; });
}

Arrays ops_after(const Arrays& sources, const Arrays& results) {
  const Ops ops = from_last_matmuls(results);
  std::vector<bool> depends(ops.nodes.size());
  for (const mx::array& source : sources) {
    if (const auto found = ops.places.find(source.id());
        found != ops.places.end()) {
      depends[found->second] = true;
    }
  }
  for (const auto& [input, user] : ops.edges) {
    depends[user] = depends[user] || depends[input];
  }
  return ops.where([&](size_t i) { return depends[i]; });
}

Arrays last_matmuls(const Arrays& results) {
  const Ops ops = from_last_matmuls(results);
  std::vector<bool> feeds(ops.nodes.size()), is_chunked(ops.nodes.size());
  for (auto edge = ops.edges.rbegin(); edge != ops.edges.rend(); ++edge) {
    const auto [input, user] = *edge;
    const mx::array& result = *ops.nodes[user];
    if (is_chunked[user] || is_made_by(result, "TwoPass")) {
      is_chunked[input] = true;
    } else if (!feeds[input]) {
      const bool is_narrow =
          result.size() * kNarrowing <= ops.nodes[input]->size();
      feeds[input] = (feeds[user] && !is_narrow) || is_matmul(result);
    }
  }
  return ops.where([&](size_t i) {
    return !feeds[i] && !is_chunked[i] && is_matmul(*ops.nodes[i]);
  });
}

bool is_constant(const mx::array& array) {
  return !array.has_primitive() && array.is_available();
}

Dependents::Dependents(const Arrays& sources, const Arrays& fence) {
  for (const mx::array& source : sources) {
    known_.emplace(source.id(), true);
  }
  for (const mx::array& array : fence) {
    known_.emplace(array.id(), false);
  }
}

bool Dependents::contains(const mx::array& array) {
  if (known_.empty()) {
    return false;
  }
  // Each entry is a node, and how many of its inputs are no dependents.
  std::vector<std::pair<const mx::array*, size_t>> path{{&array, 0}};
  while (!known_.contains(array.id())) {
    auto& [node, cleared] = path.back();
    const bool is_clear = cleared == node->inputs().size();
    const mx::array* input = is_clear ? nullptr : &node->inputs()[cleared];
    if (input && !known_.contains(input->id())) {
      path.emplace_back(input, 0);
    } else if (input && !known_.at(input->id())) {
      ++cleared;
    } else {
      known_.emplace(node->id(), !is_clear);
      path.pop_back();
    }
  }
  return known_.at(array.id());
}

bool can_wait_for(const mx::array& result, const mx::array& cotangent) {
  if (!is_pending(result)) {
    return false;
  }
  // The result's own ancestors cannot need it. Marking the nearest of them
  // keeps the search out of the model.
  std::unordered_set<std::uintptr_t> seen{cotangent.id()};
  visit_ancestors(result, kFenceSize, seen);
  return visit_ancestors(cotangent, kSearchBudget, seen) &&
      !seen.contains(result.id());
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

bool broadcasts_constant(const mx::array& array) {
  if (!is_made_by(array, "Broadcast")) {
    return false;
  }
  // Nothing but the graph may hold the value. The tracer's mark would not do,
  // as an inner transform can clear it.
  const mx::array& value = array.inputs()[0];
  return value.ndim() == 0 && mx::issubdtype(value.dtype(), mx::floating) &&
      is_constant(value) && value.is_donatable();
}

} // namespace mlx_losses
