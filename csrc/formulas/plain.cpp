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

Rows::Softmax Rows::softmax(const array& x) const {
  if (x.size() == 0) { // MLX takes no maximum of an empty array.
    return {x, total(x)};
  }
  const array peak = mx::max(x, last_axes(axes_, x.ndim()), true, s_);
  const array z = mx::subtract(x, mx::stop_gradient(peak, s_), s_);

  // Where the peak holds over half the probability, its own terms are made
  // constants. Its gradient then comes out as minus the sum of the others',
  // with no `p - 1` to round away. Elsewhere that sum would only gather errors.
  const array confident =
      mx::stop_gradient(mx::less(total(mx::exp(z, s_)), number(2), s_), s_);
  const array is_peak = mx::stop_gradient(
      mx::logical_and(
          mx::equal(z, number(0), s_),
          mx::expand_dims(confident, last_axes(axes_, x.ndim()), s_),
          s_),
      s_);
  const array at_peak = spread(total(mx::where(is_peak, z, number(0), s_)), z);
  const array shifted = fill(mx::subtract(z, at_peak, s_), is_peak, 0);
  const array sum = total(fill(mx::exp(shifted, s_), is_peak, 0));
  return {shifted, mx::subtract(sum, fill(number(1), confident, 0), s_)};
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
