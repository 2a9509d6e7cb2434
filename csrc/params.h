#pragma once

#include <cstdint>

namespace mlx_losses {

using std::int32_t;
using std::int64_t;

#include "metal/catalog.h"
#include "metal/params.h"

} // namespace mlx_losses
