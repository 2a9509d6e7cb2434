// The softmax of each row, in the terms of metal/core/softmax.h.
#pragma once

#include "csrc/reference/rows.h"

namespace mlx_losses::reference {

// probs = exp(shifted) / (1 + sum_without_max)
struct Softmax {
  Tensor capped; // The logits, after any softcap.
  Tensor shifted; // The scores, less the largest.
  Tensor sum_without_max;
  Tensor probs;
  Tensor log_probs;
  Tensor row_max; // The largest capped logit, as a constant.
  Tensor log_sum; // logsumexp, less the largest score.
  Tensor logsumexp;
};

// Returns tanh(x * tanh_scale) if there is a softcap, and else x. A logit of
// -inf stays -inf, unless the cap bounds that too.
Tensor softcap(const Tensor& x, const LogitScaling& scaling);

Softmax
softmax(const Rows& rows, const Tensor& logits, const LogitScaling& scaling);

} // namespace mlx_losses::reference
