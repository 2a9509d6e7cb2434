#include "csrc/mlx_internals/memory.h"

#include <string_view>
#include <typeinfo>

#include "mlx/version.h"

namespace mlx_losses {

bool owns_memory(const mx::array& array) {
#if MLX_VERSION_NUMERIC >= 32004
  return array.data_shared_ptr()->is_owned();
#else
  // By name, as each library has its own copy of a type's info.
  return std::string_view(array.data_shared_ptr()->d.target_type().name()) ==
      typeid(&mx::allocator::free).name();
#endif
}

bool is_donatable(const Arrays& inputs, int input, Arrays& outputs) {
  // Ask with the references in the other outputs' lists set aside.
  auto set_other_lists = [&](const mx::array& value) {
    for (auto& output : outputs) {
      if (&output.inputs() != &inputs) {
        output.inputs()[input] = value;
      }
    }
  };
  set_other_lists(inputs.back());
  // Before 0.32.4, MLX would donate borrowed memory too.
  const bool donatable = inputs[input].size() > 0 &&
      inputs[input].is_donatable() && owns_memory(inputs[input]);
  set_other_lists(inputs[input]);
  return donatable;
}

} // namespace mlx_losses
