// Reads MLX's graph: the ops that will compute an array, if it is evaluated.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "csrc/loss.h"

namespace mlx_losses {

// Whether nothing has evaluated `array` yet, or has begun to.
bool is_pending(const mx::array& array);

// By name, since MLX exports few of its primitives' types.
bool is_made_by(const mx::array& array, std::string_view primitive);

// Whether `array` broadcasts a float whose gradient no transform can ask for,
// as it does for a Python number.
bool broadcasts_constant(const mx::array& array);

// Each op's result that `results` depend on, themselves included, once. The
// search stops at the arrays in `given`.
Arrays nodes_under(Arrays results, const std::vector<Arrays>& given = {});

// Whether `array` is one of `others`, or is computed from one.
bool depends_on(const mx::array& array, const Arrays& others);

// Evaluates an op's result, unless a transform under way rules that out or
// would pay for it. Says whether it did.
bool evaluate_early(const mx::array& array);

// Whether `mx::compile` is tracing a function for inputs of any shape.
bool is_shapeless();

// The op that made an array. It holds no array, so it keeps no memory alive.
class Op {
 public:
  using Setting = std::variant<bool, int, float, std::string, std::vector<int>>;

  // Nothing for an array that has been evaluated, or that no op made.
  static std::optional<Op> of(const mx::array& array);

  std::string name() const;
  mx::Stream stream() const;
  // The same for the ops that one compiled function makes on each call.
  std::uintptr_t identity() const;
  // What it holds beside its inputs, for the ops that a head is read through.
  std::map<std::string, Setting> settings() const;

  // The op again, on other inputs. It must be one that holds no shape or axis.
  mx::array apply(Arrays inputs, const std::vector<int>& shape) const;

 private:
  explicit Op(const mx::array& result)
      : primitive_(result.primitive_ptr()), dtype_(result.dtype()) {}

  std::shared_ptr<mx::Primitive> primitive_;
  mx::Dtype dtype_;
};

} // namespace mlx_losses
