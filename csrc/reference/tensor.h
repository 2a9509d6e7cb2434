// An array that knows its stream, so that a formula can use operators: MLX's
// own run on the default stream. A number takes the type of the other operand.
#pragma once

#include "mlx/ops.h"

namespace mlx_losses::reference {

namespace mx = mlx::core;

struct Tensor {
  mx::array array;
  mx::Stream stream;

  Tensor with(mx::array other) const {
    return {std::move(other), stream};
  }

  Tensor number(double value) const {
    return with(mx::array(value, array.dtype()));
  }

  Tensor as(mx::Dtype dtype) const {
    return with(mx::astype(array, dtype, stream));
  }
};

#define UNARY(name, op)                       \
  inline Tensor name(const Tensor& x) {       \
    return x.with(mx::op(x.array, x.stream)); \
  }

UNARY(operator-, negative)
UNARY(operator!, logical_not)
UNARY(abs, abs)
UNARY(exp, exp)
UNARY(expm1, expm1)
UNARY(log, log)
UNARY(log1p, log1p)
UNARY(tanh, tanh)
UNARY(is_finite, isfinite)
UNARY(constant, stop_gradient)

#undef UNARY

#define BINARY(name, op)                                 \
  inline Tensor name(const Tensor& a, const Tensor& b) { \
    return a.with(mx::op(a.array, b.array, a.stream));   \
  }                                                      \
  inline Tensor name(const Tensor& a, double b) {        \
    return name(a, a.number(b));                         \
  }                                                      \
  inline Tensor name(double a, const Tensor& b) {        \
    return name(b.number(a), b);                         \
  }

BINARY(operator+, add)
BINARY(operator-, subtract)
BINARY(operator*, multiply)
BINARY(operator/, divide)
BINARY(operator<, less)
BINARY(operator==, equal)
BINARY(operator&&, logical_and)
BINARY(minimum, minimum)

#undef BINARY

inline Tensor where(const Tensor& mask, const Tensor& yes, const Tensor& no) {
  return no.with(
      mx::where(constant(mask).array, yes.array, no.array, no.stream));
}

inline Tensor where(const Tensor& mask, double yes, const Tensor& no) {
  return where(mask, no.number(yes), no);
}

inline Tensor where(const Tensor& mask, const Tensor& yes, double no) {
  return where(mask, yes, yes.number(no));
}

} // namespace mlx_losses::reference
