// Each loss in plain MLX ops: for jvp, higher derivatives, float64, forms
// without a kernel, and MLX_LOSSES_REFERENCE=1.
#pragma once

#include <type_traits>

#include "csrc/loss.h"

namespace mlx_losses::plain {

using Formula = std::remove_pointer_t<Loss::Formula>;

Formula cross_entropy;
Formula soft_cross_entropy;

// These give a row's sum, or with no row axes the terms.
Formula kl_log_probs;
Formula kl_probs;

Formula kl_logits;
Formula kl_logits_terms;

} // namespace mlx_losses::plain
