// Lists of arrays, as MLX's transforms pass them around.
#pragma once

#include "csrc/loss.h"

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

} // namespace mlx_losses
