// What the plain-ops formulas share.
//
// They must hold under differentiation and shapeless compile. So they read no
// sizes, and they mask an op's argument rather than its result: the gradient of
// `where` is a product, which lets NaN through.
#pragma once

#include "csrc/formulas/tensor.h"
#include "csrc/loss.h"

namespace mlx_losses::plain {

// The sum over trailing axes. MLX's own is a running sum on the CPU, which
// drifts by 5% over 2^22 equal float32 terms.
Tensor total(const Tensor& x, int axes);

// How many elements the trailing axes hold.
Tensor count(const Tensor& x, int axes, mx::Dtype dtype);

// weight * value, and 0 where the weight is 0.
Tensor weigh(const Tensor& weight, const Tensor& value);

// log((a + offset) / (b + offset)), accurate also as a nears b.
Tensor log_ratio(const Tensor& a, const Tensor& b, double offset);

// One call of a loss, as rows of the result's float type.
class Rows {
 public:
  Rows(const Arrays& operands, const Options& options, mx::Stream stream);

  const Options& options;
  Tensor inputs;
  Tensor targets; // Labels stay integers.
  std::optional<Tensor> class_weights;
  // The rows that a mask leaves out. Both operands are ones there.
  std::optional<Tensor> ignored;

  Tensor total(const Tensor& x) const;
  Tensor classes() const;
  // Each row's value, ready to broadcast along its row.
  Tensor column(const Tensor& per_row) const;
  // Repeats each row's value along its row.
  Tensor spread(const Tensor& per_row) const;
  // A result of kColumns per row, with one of them replaced.
  Tensor with_column(const Tensor& result, int number, const Tensor& per_row)
      const;
};

// probs = exp(shifted) / (1 + rest), as in metal/softmax.h.
struct Softmax {
  Tensor shifted;
  Tensor rest;
  Tensor probs;
  Tensor log_probs;
  Tensor top; // The largest squashed logit, as a constant.
  Tensor log_sum; // logsumexp, less the top's score.
  Tensor logsumexp;
};

Softmax softmax(const Rows& rows, const Tensor& logits, const Side& side);

// Rows of one axis, under their labels.
struct Labelled {
  explicit Labelled(const Rows& rows);

  Tensor ignored;
  Tensor logits; // Zeros in an ignored row.
  Tensor is_label;
  // 1, or NaN for a label past the last class. As a factor it spoils the
  // gradient too.
  Tensor validity;
};

} // namespace mlx_losses::plain
