// Lists of arrays, as MLX's transforms pass them around.
#pragma once

#include <algorithm>
#include <unordered_set>

#include "csrc/loss.h"
#include "mlx/ops.h"

namespace mlx_losses {

inline Arrays pick(const Arrays& arrays, const std::vector<int>& positions) {
  Arrays picked;
  for (int position : positions) {
    picked.push_back(arrays[position]);
  }
  return picked;
}

inline Arrays replace(
    Arrays arrays,
    const std::vector<int>& positions,
    const Arrays& values) {
  for (size_t i = 0; i < positions.size(); ++i) {
    arrays[positions[i]] = values[i];
  }
  return arrays;
}

// Each op's result that `results` depend on, themselves included, once. The
// search stops at the arrays in `given`.
inline Arrays nodes_under(
    Arrays results,
    const std::vector<Arrays>& given = {}) {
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

// Under vmap, where an array that is not mapped has the axis -1.
inline int batch_size(const Arrays& arrays, const std::vector<int>& axes) {
  const size_t mapped = std::ranges::max_element(axes) - axes.begin();
  return arrays[mapped].shape(axes[mapped]);
}

inline mx::array
batch_first(const mx::array& array, int axis, int size, mx::Stream stream) {
  if (axis >= 0) {
    return mx::moveaxis(array, axis, 0, stream);
  }
  mx::Shape shape = array.shape();
  shape.insert(shape.begin(), size);
  return mx::broadcast_to(array, shape, stream);
}

} // namespace mlx_losses
