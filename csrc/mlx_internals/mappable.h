// Gives vmap a rule for an op that has none, such as a quantized matmul.
//
// A head needs one even where the caller maps only the targets: they choose the
// rows that the head runs on.
#pragma once

#include "csrc/common/arrays.h"
#include "mlx/primitives.h"

namespace mlx_losses {

// Runs another primitive, which has one result. Under vmap, it runs once for
// each index of the batch.
//
// Assumes (MLX 0.32.2 to 0.32.5; test: test_ops_without_a_rule_for_vmap) that a
// primitive can fill an array that another one makes.
class Mappable : public mx::Primitive {
 public:
  // Returns `result` again, as the result of a Mappable.
  static mx::array remake(const mx::array& result) {
    return make(
        result.primitive_ptr(),
        result.shape(),
        result.dtype(),
        result.inputs());
  }

  Mappable(std::shared_ptr<mx::Primitive> op, mx::Shape shape, mx::Dtype dtype)
      : Primitive(op->stream()), op(op), shape_(shape), dtype_(dtype) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    op->eval_cpu(inputs, outputs);
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    op->eval_gpu(inputs, outputs);
  }

  Arrays vjp(
      const Arrays& inputs,
      const Arrays& cotangents,
      const std::vector<int>& argnums,
      const Arrays& outputs) override {
    return op->vjp(inputs, cotangents, argnums, outputs);
  }

  Arrays jvp(
      const Arrays& inputs,
      const Arrays& tangents,
      const std::vector<int>& argnums) override {
    return op->jvp(inputs, tangents, argnums);
  }

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    Arrays slices;
    for (int i = 0; i < batch_size(inputs, axes); ++i) {
      slices.push_back(
          make(op, shape_, dtype_, slice_of_batch(inputs, axes, i, stream())));
    }
    const mx::array none = mx::zeros(shape_, dtype_, stream());
    return {
        {slices.empty() ? batch_first(none, -1, 0, stream())
                        : mx::stack(slices, stream())},
        {0}};
  }

  const char* name() const override {
    return op->name();
  }

  const std::shared_ptr<mx::Primitive> op;

 private:
  static mx::array make(
      const std::shared_ptr<mx::Primitive>& op,
      const mx::Shape& shape,
      mx::Dtype dtype,
      const Arrays& inputs) {
    return {shape, dtype, std::make_shared<Mappable>(op, shape, dtype), inputs};
  }

  mx::Shape shape_;
  mx::Dtype dtype_;
};

} // namespace mlx_losses
