// The softmax of each row, in the terms of metal/core/softmax.h.
#pragma once

#include "csrc/reference/rows.h"

namespace mlx_losses::reference {

// probs = exp(shifted) / (1 + sum_without_max)
struct Softmax {
  Tensor shifted; // The scores, less the largest.
  Tensor sum_without_max;
  Tensor probs;
  Tensor log_probs;
  Tensor row_max; // The largest capped logit, as a constant.
  Tensor log_sum; // logsumexp, less the largest score.
  Tensor logsumexp;
};

Softmax
softmax(const Rows& rows, const Tensor& logits, const LogitScaling& scaling);

} // namespace mlx_losses::reference
