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

// Returns each row's KL(p || q), for two softmaxes.
Tensor kl_of(const Rows& rows, const Pair& pair);

// Clips a divergence that rounding left below 0, and leaves its gradient alone.
Tensor at_least_zero(const Tensor& loss);

} // namespace mlx_losses::reference
