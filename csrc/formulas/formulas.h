// Each loss in plain MLX ops: for jvp, higher derivatives, float64, forms
// without a kernel, and MLX_LOSSES_REFERENCE=1.
#pragma once

#include "csrc/loss.h"

namespace mlx_losses::plain {

Formula cross_entropy, soft_cross_entropy;
Formula kl_log_probs, kl_log_probs_elementwise;
Formula kl_probs, kl_probs_elementwise;
Formula kl_logits, kl_logits_elementwise;

} // namespace mlx_losses::plain
