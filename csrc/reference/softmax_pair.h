// Two distributions, for a divergence. The targets' is p, and the inputs' is q.
#pragma once

#include "csrc/reference/softmax.h"

namespace mlx_losses::reference {

struct Pair {
  Tensor p;
  Tensor q;
  Tensor gap; // log p - log q
};

Pair pair_of(const Rows& rows, const Softmax& q, const Softmax& p);

// Returns the terms p * gap, for a sum along the row. `x * scale` is log q plus
// a constant. The sum's gradient by p's logits does not cancel where a mask
// makes the gaps huge; see AnchorReducer in metal/core/softmax_vjp.h.
Tensor anchored_terms(
    const Rows& rows,
    const Softmax& p,
    const Tensor& gap,
    const Tensor& x,
    double scale);

// Returns each row's KL(p || q), for two softmaxes. `terms` are p * gap.
Tensor kl_of(const Rows& rows, const Pair& pair, const Tensor& terms);
Tensor kl_of(const Rows& rows, const Pair& pair);

// Clips a divergence that rounding left below 0, and leaves its gradient alone.
Tensor at_least_zero(const Tensor& loss);

} // namespace mlx_losses::reference
