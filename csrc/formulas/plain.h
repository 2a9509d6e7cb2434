// What the plain-ops formulas share.
//
// They must hold under differentiation and shapeless compile. So they read no
// sizes, and they mask an op's argument rather than its result: the gradient of
// `where` is a product, which lets NaN through.
#pragma once

#include "csrc/loss.h"
#include "mlx/ops.h"

namespace mlx_losses::plain {

// The sum over trailing axes. MLX's own is a running sum on the CPU, which
// drifts by 5% over 2^22 equal float32 terms.
mx::array total(const mx::array& x, int axes, mx::Stream s);

// How many elements the trailing axes hold.
mx::array count(const mx::array& x, int axes, mx::Dtype dtype, mx::Stream s);

// Ops on rows of one float type, on one stream.
class Rows {
 public:
  Rows(
      const mx::array& inputs,
      const mx::array& targets,
      const Options& options,
      mx::Stream stream);

  // In the type of the loss.
  mx::array widen(const mx::array& x) const;
  mx::array number(double value) const;

  mx::array total(const mx::array& x) const;
  mx::array classes(const mx::array& x) const;
  // Repeats each row's value along `like`.
  mx::array spread(const mx::array& per_row, const mx::array& like) const;
  // Marks each row's class number `index`. For rows of one axis.
  mx::array one_hot(const mx::array& index, const mx::array& like) const;
  // `x`, but `value` where `mask` holds.
  mx::array fill(const mx::array& x, const mx::array& mask, double value) const;

  // log((a + offset) / (b + offset)), accurate also as a nears b.
  mx::array log_ratio(const mx::array& a, const mx::array& b, double offset)
      const;

  // softmax(x) = exp(shifted) / (1 + rest), as in metal/arithmetic.h.
  struct Softmax {
    mx::array shifted;
    mx::array rest;
  };
  Softmax softmax(const mx::array& x) const;
  mx::array probs(const Softmax& softmax) const;
  mx::array log_probs(const Softmax& softmax) const;

 private:
  int axes_;
  mx::Dtype dtype_;
  mx::Stream s_;
};

} // namespace mlx_losses::plain
