// Each loss in plain MLX ops: for jvp, higher derivatives, float64, forms
// without a kernel, and MLX_LOSSES_REFERENCE=1.
#pragma once

#include "csrc/formulas/plain.h"

namespace mlx_losses::plain {

Formula cross_entropy, cross_entropy_slice, soft_cross_entropy, token_stats;
Formula kl_given, kl_given_elementwise;
Formula kl_logits, kl_logits_elementwise;
Formula js_logits, js_logits_elementwise;
Formula js_given, js_given_elementwise;

// The same formula reads every space.
constexpr Formula* kl_mixed = kl_given;
constexpr Formula* kl_mixed_elementwise = kl_given_elementwise;

} // namespace mlx_losses::plain
