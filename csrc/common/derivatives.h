// Arrays with chosen derivatives. MLX's own ops cannot make these, since their
// derivatives are products, and NaN or infinity times 0 is NaN.
#pragma once

#include "csrc/common/arrays.h"

namespace mlx_losses {

// Returns `x`. Where `is_open`, which is broadcast, is false, every derivative
// that passes through it, in either direction, becomes exactly 0.
mx::array gate(const mx::array& x, const mx::array& is_open, mx::Stream stream);

// Adds each of `rows` to the row of `table` that the column `numbers` names.
// Unlike the scatter that Python offers, it has a jvp.
mx::array add_rows(
    const mx::array& table,
    const mx::array& numbers,
    const mx::array& rows);

// Returns `value`, which is differentiated as `source` would be. Both have one
// shape and type.
mx::array with_gradient_of(
    const mx::array& source,
    const mx::array& value,
    mx::Stream stream);

} // namespace mlx_losses
