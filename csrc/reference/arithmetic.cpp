#include "csrc/reference/arithmetic.h"

#include <numeric>

namespace mlx_losses::reference {

std::vector<int> last_axes(int count, const Tensor& of) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), int(of.array.ndim()) - count);
  return axes;
}

Tensor for_summing(const Tensor& x) {
  return x.stream.device == mx::Device::cpu ? x.as(mx::float64) : x;
}

Tensor total(const Tensor& x, int axes) {
  if (axes == 0) {
    return x;
  }
  return x
      .with(mx::sum(for_summing(x).array, last_axes(axes, x), false, x.stream))
      .as(x.array.dtype());
}

Tensor count(const Tensor& x, int axes, mx::Dtype dtype) {
  // Counted as an integer, the one type that every back end can count in.
  const mx::array size = mx::number_of_elements(
      x.array, last_axes(axes, x), false, mx::int64, x.stream);
  return x.with(size).as(dtype);
}

Tensor weigh(const Tensor& weight, const Tensor& value) {
  return weight * where(weight == 0, 0, value);
}

Tensor log_ratio(const Tensor& a, const Tensor& b, double offset) {
  const Tensor rough = log(a + offset) - log(b + offset);
  // The difference of logarithms has the better derivative, log1p the better
  // value.
  const Tensor change = (a - b) / (b + offset);
  return rough + constant(where(abs(change) < 0.5, log1p(change) - rough, 0));
}

} // namespace mlx_losses::reference
