// An op that does nothing, and that every transform passes through.
#pragma once

#include "csrc/common/arrays.h"
#include "mlx/primitives.h"

namespace mlx_losses {

// Gives its first input. The others only have to be evaluated before it, as
// with `mx::depends`, which has no vmap or jvp.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: test_identities_are_not_merged) that
// compile neither removes nor merges a primitive without `is_equivalent`.
class Identity : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;

  // Makes a node with `primitive`, which may be of a derived class.
  static mx::array make(std::shared_ptr<Identity> primitive, Arrays inputs) {
    for (size_t i = 1; i < inputs.size(); ++i) {
      inputs[i] = mx::stop_gradient(inputs[i], primitive->stream());
    }
    return mx::array(inputs[0].shape(), inputs[0].dtype(), primitive, inputs);
  }

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    output.copy_shared_buffer(inputs[0]);
  }

  void eval_gpu(const Arrays& inputs, mx::array& output) override {
    eval_cpu(inputs, output);
  }

  Arrays vjp(
      const Arrays&,
      const Arrays& cotangents,
      const std::vector<int>&,
      const Arrays&) override {
    return cotangents;
  }

  Arrays jvp(const Arrays&, const Arrays& tangents, const std::vector<int>&)
      override {
    return tangents;
  }

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    // MLX expects the result to be mapped if any input is.
    Arrays mapped;
    for (size_t i = 0; i < inputs.size(); ++i) {
      mapped.push_back(
          batch_first(inputs[i], axes[i], batch_size(inputs, axes), stream()));
    }
    return {{make(another(), mapped)}, {0}};
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return {inputs[0].shape()};
  }

  const char* name() const override {
    return "Identity";
  }

 private:
  // Makes a primitive like this one.
  virtual std::shared_ptr<Identity> another() {
    return std::make_shared<Identity>(stream());
  }
};

// Returns `x` as a node of its own.
inline mx::array identity_of(const mx::array& x, mx::Stream stream) {
  return Identity::make(std::make_shared<Identity>(stream), {x});
}

} // namespace mlx_losses
