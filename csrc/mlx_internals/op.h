// One op of MLX's graph, for the Python code that reads a head from logits.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>

#include "csrc/common/arrays.h"

namespace mlx_losses {

// The op that makes an array. It holds no array, so it keeps no memory alive.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: heads_are_read) that an op's name,
// inputs and `state()` say what it computes.
class Op {
 public:
  using Setting =
      std::variant<bool, int, double, std::string, std::vector<int>>;

  // Gives none for an array that has been evaluated, or that no op makes.
  static std::optional<Op> of(const mx::array& array);

  const mx::Primitive& primitive() const {
    return *primitive_;
  }

  std::string name() const;
  mx::Stream stream() const;
  // A number that is the same for a compiled function's op on each call.
  std::uintptr_t identity() const;
  // Which of the op's results the array is.
  int position() const {
    return position_;
  }
  // What it holds beside its inputs, for the ops that a head is read through.
  std::map<std::string, Setting> settings() const;

  // Whether it treats each row along the last axis by itself, and holds no
  // shape or axis. Such an op can be applied to inputs of any shape.
  //
  // Assumes (MLX 0.32.2 to 0.32.5; test: test_row_wise_ops) that this is so for
  // each name in the list.
  bool is_row_wise() const;
  // All its results get this shape. Only the array's own is returned.
  mx::array apply(const Arrays& inputs, const std::vector<int>& shape) const;

  // Whether it keeps the order of the elements, and changes only the shape.
  bool is_reshape() const;

  // Whether it is element-wise ops that `mx::compile` has fused into one.
  //
  // Assumes (MLX 0.32.2 to 0.32.5; test: test_a_compiled_op_takes_any_shape)
  // that such an op can be applied to inputs of another shape.
  bool is_compiled() const;

  // Whether it may stand for an argument of a transformed function.
  //
  // Assumes (MLX 0.32.2 to 0.32.5; test: heads_keep_their_gradients) that a
  // transform differentiates a `Copy` of an argument that is not yet evaluated.
  bool may_be_argument() const;

 private:
  explicit Op(const mx::array& result);

  std::shared_ptr<mx::Primitive> primitive_;
  std::vector<mx::Dtype> dtypes_; // Of all its results.
  int position_;
};

} // namespace mlx_losses
