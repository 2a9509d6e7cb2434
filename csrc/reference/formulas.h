// The reference: each loss as a formula in ordinary MLX ops. It serves jvp,
// higher derivatives, float64, losses without a kernel, and
// MLX_LOSSES_REFERENCE=1.
//
// A formula must hold under differentiation and shapeless compile. So it reads
// no sizes, and it masks an op's argument rather than its result: the gradient
// of `where` is a product, which lets NaN through. Only the lattices read
// sizes.
#pragma once

#include "csrc/reference/rows.h"

namespace mlx_losses::reference {

// Every loss in the table has a formula of its own name.
#define DECLARE_FORMULA(name, ...) Tensor name(const Rows& rows);
FOR_EACH_LOSS(DECLARE_FORMULA)
#undef DECLARE_FORMULA

// Adds a call's formula to MLX's graph.
mx::array
apply(const LossCall& call, const Arrays& operands, mx::Stream stream);

} // namespace mlx_losses::reference
