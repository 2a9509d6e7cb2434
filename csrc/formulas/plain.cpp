#include "csrc/formulas/plain.h"

#include <cmath>
#include <numeric>

namespace mlx_losses::plain {
namespace {

std::vector<int> last_axes(int count, const Tensor& of) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), int(of.array.ndim()) - count);
  return axes;
}

// A GPU has no float64, and adds in a tree.
Tensor for_summing(const Tensor& x) {
  return x.stream.device == mx::Device::cpu ? x.as(mx::float64) : x;
}

Tensor widen(const Arrays& operands, int operand, mx::Stream stream) {
  const bool is_double = operands[kInputs].dtype() == mx::float64 ||
      operands[kTargets].dtype() == mx::float64;
  const Tensor x{operands[operand], stream};
  return x.array.dtype() == mx::int64
      ? x
      : x.as(is_double ? mx::float64 : mx::float32);
}

// tanh(x * squeeze), where -inf stays -inf unless the side caps it too.
Tensor squash(const Tensor& x, const Side& side) {
  const Tensor masked = x == -INFINITY;
  const Tensor u = where(masked, 0, x) * side.squeeze();
  // MLX's derivative, 1 - tanh^2, cancels where tanh saturates. This form's
  // does not.
  const Tensor sign = where(u < 0, -1, u.number(1));
  const Tensor e = exp(-2 * sign * u);
  const Tensor moving = -2 * sign * (e / (e + 1));
  return where(
      masked,
      side.caps_infinity ? -1 : -INFINITY,
      constant(tanh(u)) + (moving - constant(moving)));
}

Tensor class_numbers(const Tensor& like) {
  const mx::Stream s = like.stream;
  const mx::array ones = mx::ones_like(constant(like).array, mx::int32, s);
  return like.with(mx::cumsum(ones, -1, false, false, s));
}

} // namespace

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

Rows::Rows(const Arrays& operands, const Options& options, mx::Stream stream)
    : options(options),
      inputs(widen(operands, kInputs, stream)),
      targets(widen(operands, kTargets, stream)) {
  if (options.has_mask) {
    ignored = widen(operands, kWeights, stream) == 0;
    inputs = where(column(*ignored), 1, inputs);
    targets = where(column(*ignored), 1, targets);
  } else if (operands.size() > kWeights) {
    class_weights = widen(operands, kWeights, stream);
  }
}

Tensor Rows::total(const Tensor& x) const {
  return plain::total(x, options.row_axes);
}

Tensor Rows::classes() const {
  return count(inputs, options.row_axes, inputs.array.dtype());
}

Tensor Rows::column(const Tensor& per_row) const {
  return per_row.with(
      mx::expand_dims(
          per_row.array, last_axes(options.row_axes, inputs), per_row.stream));
}

Tensor Rows::spread(const Tensor& per_row) const {
  // The gradient of a broadcast is a sum too.
  const Arrays pair = mx::broadcast_arrays(
      {column(for_summing(per_row)).array, constant(inputs).array},
      inputs.stream);
  return inputs.with(pair[0]).as(inputs.array.dtype());
}

// By selection, since the gradient of a concatenation needs fixed shapes.
Tensor Rows::with_column(
    const Tensor& result,
    int number,
    const Tensor& per_row) const {
  const Tensor numbers = result.with(mx::arange(kColumns, result.stream));
  return where(numbers == number, column(per_row), result);
}

Softmax softmax(const Rows& rows, const Tensor& logits, const Side& side) {
  if (logits.array.size() == 0) { // MLX takes no maximum of an empty array.
    const Tensor none = rows.total(logits);
    return {logits, none, logits, logits, none, none, none};
  }
  const Tensor x = side.cap > 0 ? squash(logits, side) : logits;
  const Tensor peak = constant(x.with(
      mx::max(x.array, last_axes(rows.options.row_axes, x), false, x.stream)));
  const Tensor offset = x - rows.column(peak);
  const Tensor z = side.gain() == 1 ? offset : offset * side.gain();

  // Where the peak holds over half the probability, its own terms are made
  // constants. Its gradient then comes out as minus the sum of the others',
  // with no `p - 1` to round away. Elsewhere that sum would only gather errors.
  const Tensor confident = rows.total(exp(z)) < 2;
  const Tensor is_peak = z == 0 && rows.column(confident);
  const Tensor at_peak = rows.total(where(is_peak, z, 0));
  const Tensor shifted = where(is_peak, 0, z - rows.spread(at_peak));
  const Tensor exps = exp(shifted);
  const Tensor rest =
      rows.total(where(is_peak, 0, exps)) - where(confident, 0, z.number(1));
  return {
      shifted,
      rest,
      exps / rows.spread(rest + 1),
      shifted - rows.spread(log1p(rest)),
      peak,
      at_peak + log1p(rest),
      peak * side.gain() + at_peak + log1p(rest)};
}

Labelled::Labelled(const Rows& rows)
    : ignored(rows.targets < 0),
      logits(where(rows.column(ignored), 0, rows.inputs)),
      is_label(class_numbers(logits) == rows.column(rows.targets)),
      validity(where(
          rows.targets < count(logits, 1, mx::int64),
          logits.number(1),
          NAN)) {}

} // namespace mlx_losses::plain
