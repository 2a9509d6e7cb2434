// Sums and logarithms that MLX's own ops would get less exactly.
#pragma once

#include <vector>

#include "csrc/reference/tensor.h"

namespace mlx_losses::reference {

// Lists the last `count` axes of a tensor.
std::vector<int> last_axes(int count, const Tensor& of);

// Converts to float64 on the CPU, where MLX's sum is a running one that drifts
// by 5% over 2^22 equal float32 terms. A GPU has no float64, but adds in a
// tree.
Tensor for_summing(const Tensor& x);

// Sums over the last `axes` axes.
Tensor total(const Tensor& x, int axes);

// Counts the elements in the last `axes` axes, also under shapeless compile.
Tensor count(const Tensor& x, int axes, mx::Dtype dtype);

// Returns weight * value, and 0 where the weight is 0.
Tensor weigh(const Tensor& weight, const Tensor& value);

// Returns log((a + offset) / (b + offset)), accurate also as a nears b.
Tensor log_ratio(const Tensor& a, const Tensor& b, double offset);

} // namespace mlx_losses::reference
