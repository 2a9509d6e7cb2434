#include "csrc/reference/rows.h"

#include <cmath>

namespace mlx_losses::reference {
namespace {

// Numbers the classes, without reading how many there are.
Tensor class_indices(const Tensor& like) {
  const mx::Stream s = like.stream;
  const mx::array ones = mx::ones_like(constant(like).array, mx::int32, s);
  return like.with(mx::cumsum(ones, -1, false, false, s));
}

} // namespace

bool is_in_float64(const LossCall& call, const Arrays& operands) {
  return operands[kInputs].dtype() == mx::float64 ||
      (call.loss.takes(kTargets) && operands[kTargets].dtype() == mx::float64);
}

Rows::Rows(const LossCall& call, const Arrays& operands, mx::Stream stream)
    : options(call.options) {
  const mx::Dtype dtype =
      is_in_float64(call, operands) ? mx::float64 : mx::float32;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor x{operands[i], stream};
    const bool is_float = mx::issubdtype(x.array.dtype(), mx::floating);
    operands_.emplace(call.operands[i], is_float ? x.as(dtype) : x);
  }
  for (auto& [operand, x] : operands_) {
    if (has(kMask) && kBuffers[operand].extent == kPerElement) {
      x = where(column((*this)[kMask]), x, 1);
    }
  }
}

bool Rows::has(Buffer operand) const {
  return operands_.contains(operand);
}

const Tensor& Rows::operator[](Buffer operand) const {
  return operands_.at(operand);
}

Tensor Rows::total(const Tensor& x) const {
  return reference::total(x, options.row_axes);
}

Tensor Rows::largest(const Tensor& x) const {
  const std::vector<int> axes = last_axes(options.row_axes, x);
  return constant(x.with(mx::max(x.array, axes, false, x.stream)));
}

Tensor Rows::classes() const {
  const Tensor& inputs = (*this)[kInputs];
  return count(inputs, options.row_axes, inputs.array.dtype());
}

Tensor Rows::column(const Tensor& per_row) const {
  const std::vector<int> axes = last_axes(options.row_axes, (*this)[kInputs]);
  return per_row.with(mx::expand_dims(per_row.array, axes, per_row.stream));
}

Tensor Rows::spread(const Tensor& per_row) const {
  const Tensor& inputs = (*this)[kInputs];
  // The gradient of a broadcast is a sum too.
  const Arrays pair = mx::broadcast_arrays(
      {column(for_summing(per_row)).array, constant(inputs).array},
      inputs.stream);
  return inputs.with(pair[0]).as(inputs.array.dtype());
}

// By selection, since the gradient of a concatenation needs fixed shapes.
Tensor Rows::join_columns(const std::vector<Tensor>& columns) const {
  const int count = columns.size();
  Tensor result = columns[0].number(0);
  const Tensor numbers = result.with(mx::arange(count, result.stream));
  for (int i = 0; i < count; ++i) {
    result = where(numbers == i, column(columns[i]), result);
  }
  return result;
}

Labelled::Labelled(const Rows& rows)
    : ignored(rows[kLabels] < 0),
      logits(where(rows.column(ignored), 0, rows[kInputs])),
      is_label(class_indices(logits) == rows.column(rows[kLabels])),
      validity(where(
          rows[kLabels] < count(logits, 1, mx::int64),
          logits.number(1),
          NAN)) {}

} // namespace mlx_losses::reference
