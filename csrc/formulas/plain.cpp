#include "csrc/formulas/plain.h"

#include <numeric>

namespace mlx_losses::plain {
namespace {

using mx::array;

std::vector<int> last_axes(int count, int ndim) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), ndim - count);
  return axes;
}

// A GPU has no float64, and adds in a tree.
array for_summing(const array& x, mx::Stream s) {
  return s.device == mx::Device::cpu ? mx::astype(x, mx::float64, s) : x;
}

} // namespace

array total(const array& x, int axes, mx::Stream s) {
  if (axes == 0) {
    return x;
  }
  const array sum =
      mx::sum(for_summing(x, s), last_axes(axes, x.ndim()), false, s);
  return mx::astype(sum, x.dtype(), s);
}

array count(const array& x, int axes, mx::Dtype dtype, mx::Stream s) {
  // Counted as an integer, the one type that every back end can count in.
  const array size =
      mx::number_of_elements(x, last_axes(axes, x.ndim()), false, mx::int64, s);
  return mx::astype(size, dtype, s);
}

Rows::Rows(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream stream)
    : axes_(options.row_axes),
      dtype_(
          inputs.dtype() == mx::float64 || targets.dtype() == mx::float64
              ? mx::float64
              : mx::float32),
      s_(stream) {}

array Rows::widen(const array& x) const {
  return mx::astype(x, dtype_, s_);
}

array Rows::number(double value) const {
  return array(value, dtype_);
}

array Rows::total(const array& x) const {
  return plain::total(x, axes_, s_);
}

array Rows::classes(const array& x) const {
  return count(x, axes_, dtype_, s_);
}

array Rows::spread(const array& per_row, const array& like) const {
  // The gradient of a broadcast is a sum too.
  const array column = mx::expand_dims(
      for_summing(per_row, s_), last_axes(axes_, like.ndim()), s_);
  return widen(
      mx::broadcast_arrays({column, mx::stop_gradient(like, s_)}, s_)[0]);
}

array Rows::one_hot(const array& index, const array& like) const {
  const array ones = mx::ones_like(mx::stop_gradient(like, s_), mx::int32, s_);
  const array classes = mx::cumsum(ones, -1, false, false, s_);
  return mx::equal(classes, mx::expand_dims(index, -1, s_), s_);
}

array Rows::fill(const array& x, const array& mask, double value) const {
  return mx::where(mx::stop_gradient(mask, s_), number(value), x, s_);
}

array Rows::log_ratio(const array& a, const array& b, double offset) const {
  const array bottom = mx::add(b, number(offset), s_);
  const array rough = mx::subtract(
      mx::log(mx::add(a, number(offset), s_), s_), mx::log(bottom, s_), s_);
  // The difference of logarithms has the better derivative, log1p the better
  // value.
  const array change = mx::divide(mx::subtract(a, b, s_), bottom, s_);
  const array close = mx::less(mx::abs(change, s_), number(0.5), s_);
  const array error = mx::subtract(mx::log1p(change, s_), rough, s_);
  const array correction = mx::where(close, error, number(0), s_);
  return mx::add(rough, mx::stop_gradient(correction, s_), s_);
}

// Marks one largest element of each row, narrowing down axis by axis.
array Rows::first_maximum(const array& x) const {
  const std::vector<int> axes = last_axes(axes_, x.ndim());
  array marked = mx::equal(x, mx::max(x, axes, true, s_), s_);
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    const array holds =
        mx::any(marked, std::vector<int>(axis + 1, axes.end()), true, s_);
    const array earlier =
        mx::cumsum(mx::astype(holds, mx::int32, s_), *axis, false, false, s_);
    marked = mx::logical_and(marked, mx::equal(earlier, array(0), s_), s_);
  }
  return mx::stop_gradient(marked, s_);
}

Rows::Softmax Rows::softmax(const array& x) const {
  if (x.size() == 0) { // MLX takes no maximum of an empty array.
    return {x, total(x)};
  }
  // The peak's own terms are constants, so its gradient comes out as minus the
  // sum of the others', with no `p - 1` to round away.
  const array is_peak = first_maximum(x);
  const array peak = total(mx::where(is_peak, x, number(0), s_));
  const array shifted = fill(mx::subtract(x, spread(peak, x), s_), is_peak, 0);
  const array rest = total(fill(mx::exp(shifted, s_), is_peak, 0));
  const array nan_if_infinite =
      mx::stop_gradient(mx::subtract(peak, peak, s_), s_);
  return {shifted, mx::add(rest, nan_if_infinite, s_)};
}

array Rows::probs(const Softmax& softmax) const {
  const array sum =
      spread(mx::add(softmax.rest, number(1), s_), softmax.shifted);
  return mx::divide(mx::exp(softmax.shifted, s_), sum, s_);
}

array Rows::log_probs(const Softmax& softmax) const {
  const array log_sum = spread(mx::log1p(softmax.rest, s_), softmax.shifted);
  return mx::subtract(softmax.shifted, log_sum, s_);
}

} // namespace mlx_losses::plain
