#include "csrc/mlx_internals/nested.h"

#include "csrc/mlx_internals/identity.h"
#include "mlx/transforms.h"

namespace mlx_losses::nested {
namespace {

// Identities of some arrays, which have no inputs while this object lives. A
// transform takes them for constants.
class StandIns {
 public:
  StandIns(const Arrays& originals, mx::Stream stream) : originals_(originals) {
    for (const mx::array& original : originals) {
      arrays.push_back(identity_of(original, stream));
      arrays.back().inputs().clear();
    }
  }

  ~StandIns() {
    for (size_t i = 0; i < arrays.size(); ++i) {
      arrays[i].inputs() = {originals_[i]};
      arrays[i].set_tracer(originals_[i].is_tracer());
    }
  }

  // Makes `function` one of only the arrays at `positions`.
  Function fix(const Function& function, const std::vector<int>& positions) {
    return [&](const Arrays& moving) {
      return function(replace(arrays, positions, moving));
    };
  }

  Arrays arrays;

 private:
  const Arrays& originals_;
};

} // namespace

std::pair<Arrays, Arrays> vjp(
    const Function& function,
    const Arrays& arrays,
    const std::vector<int>& positions,
    const Arrays& cotangents,
    mx::Stream stream) {
  // The cotangents too, so that a loss in `function` sees at once that they do
  // not need it.
  StandIns fixed(arrays, stream), fixed_cotangents(cotangents, stream);
  return mx::vjp(
      fixed.fix(function, positions),
      pick(arrays, positions),
      fixed_cotangents.arrays);
}

Arrays jvp(
    const Function& function,
    const Arrays& arrays,
    const std::vector<int>& positions,
    const Arrays& tangents,
    mx::Stream stream) {
  StandIns fixed(arrays, stream);
  const Function of_moving = fixed.fix(function, positions);
  return mx::jvp(of_moving, pick(arrays, positions), tangents).second;
}

} // namespace mlx_losses::nested
