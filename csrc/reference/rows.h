// A formula's view of its operands: all the rows at once.
#pragma once

#include <map>

#include "csrc/common/arrays.h"
#include "csrc/common/loss_call.h"
#include "csrc/reference/arithmetic.h"

namespace mlx_losses::reference {

// Whether the inputs or the targets are float64, and so the result is too.
bool is_in_float64(const LossCall& call, const Arrays& operands);

class Rows {
 public:
  Rows(const LossCall& call, const Arrays& operands, mx::Stream stream);

  const Options& options;

  bool has(Buffer operand) const;
  // Gives an operand, with floats in the result's type. In the rows that a mask
  // leaves out, the inputs and targets are ones.
  const Tensor& operator[](Buffer operand) const;

  // Sums along each row.
  Tensor total(const Tensor& x) const;
  // Gives each row's maximum, as a constant. There must be some element.
  Tensor largest(const Tensor& x) const;
  Tensor classes() const;
  // Makes one value per row ready to broadcast along its row.
  Tensor column(const Tensor& per_row) const;
  // Repeats each row's value along its row.
  Tensor spread(const Tensor& per_row) const;
  // Joins several values per row into a result with those columns.
  Tensor join_columns(const std::vector<Tensor>& columns) const;

 private:
  std::map<Buffer, Tensor> operands_;
};

// The inputs under their labels, for rows of one axis.
struct Labelled {
  explicit Labelled(const Rows& rows);

  Tensor ignored;
  Tensor logits; // Zeros in an ignored row.
  Tensor is_label;
  // 1, or NaN for a label past the last class. As a factor it spoils the
  // gradient too.
  Tensor validity;
};

} // namespace mlx_losses::reference
