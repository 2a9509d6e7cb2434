// Whether MLX allocated an array's memory. If not, it is borrowed, as from
// NumPy: it may start at any address, and must never be overwritten.
#pragma once

#include <string_view>
#include <typeinfo>

#include "csrc/loss.h"
#include "mlx/version.h"

namespace mlx_losses {

inline bool owns_memory(const mx::array& array) {
#if MLX_VERSION_NUMERIC >= 32004
  return array.data_shared_ptr()->is_owned();
#else
  // MLX frees its own memory with a function, and gives borrowed memory back
  // with a closure. By name, as each library has its own copy of a type's info.
  return std::string_view(array.data_shared_ptr()->d.target_type().name()) ==
      typeid(&mx::allocator::free).name();
#endif
}

} // namespace mlx_losses
