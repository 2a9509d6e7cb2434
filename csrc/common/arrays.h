// Lists of arrays, as MLX's transforms pass them around.
#pragma once

#include <algorithm>
#include <vector>

#include "mlx/ops.h"

namespace mlx_losses {

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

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

// The length of the mapped axis. An array that vmap does not map has axis -1.
inline int batch_size(const Arrays& arrays, const std::vector<int>& axes) {
  const size_t mapped = std::ranges::max_element(axes) - axes.begin();
  return arrays[mapped].shape(axes[mapped]);
}

// Moves the mapped axis to the front, or repeats an array that has none.
inline mx::array
batch_first(const mx::array& array, int axis, int size, mx::Stream stream) {
  if (axis >= 0) {
    return mx::moveaxis(array, axis, 0, stream);
  }
  mx::Shape shape = array.shape();
  shape.insert(shape.begin(), size);
  return mx::broadcast_to(array, shape, stream);
}

// Returns what a mapped function sees of the arrays at one index of the batch.
inline Arrays slice_of_batch(
    Arrays arrays,
    const std::vector<int>& axes,
    int index,
    mx::Stream stream) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (axes[i] < 0) {
      continue;
    }
    mx::Shape shape = arrays[i].shape();
    shape.erase(shape.begin() + axes[i]);
    // `mx::take` refuses an empty array.
    arrays[i] = arrays[i].size() > 0
        ? mx::take(arrays[i], index, axes[i], stream)
        : mx::reshape(arrays[i], shape, stream);
  }
  return arrays;
}

} // namespace mlx_losses
