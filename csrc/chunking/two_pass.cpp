#include "csrc/chunking/two_pass.h"

#include "csrc/mlx_internals/graph.h"
#include "csrc/mlx_internals/graph_edits.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mlx_losses {
namespace {

// (operands..., values...) -> (values...)
class TwoPass : public mx::Primitive {
 public:
  TwoPass(mx::Stream stream, Passes passes, size_t value_count)
      : Primitive(stream),
        passes_(std::move(passes)),
        value_count_(value_count) {}

  static Arrays
  make(Passes passes, Arrays operands, const Arrays& values, mx::Stream s) {
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (const mx::array& value : values) {
      operands.push_back(mx::stop_gradient(value, s));
      shapes.push_back(value.shape());
      dtypes.push_back(value.dtype());
    }
    return mx::array::make_arrays(
        std::move(shapes),
        dtypes,
        std::make_shared<TwoPass>(s, std::move(passes), values.size()),
        operands);
  }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (size_t i = 0; i < value_count_; ++i) {
      outputs[i].copy_shared_buffer(inputs[inputs.size() - value_count_ + i]);
    }
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    eval_cpu(inputs, outputs);
  }

  Arrays vjp(
      const Arrays& inputs,
      const Arrays& cotangents,
      const std::vector<int>& argnums,
      const Arrays& outputs) override {
    std::map<int, mx::array> present;
    for (size_t i = 0; i < value_count_; ++i) {
      if (!is_absent(cotangents[i])) {
        present.emplace(i, cotangents[i]);
      }
    }
    if (present.empty()) { // The caller's own zeros.
      present.emplace(0, cotangents[0]);
    }
    auto [values, gradients] = passes_.backward(
        operands_of(inputs), present, argnums, state_of(outputs, present));
    for (mx::array& value : values) {
      value = mx::stop_gradient(value, stream());
    }
    replace_last_inputs(outputs, values);
    return gradients;
  }

  Arrays jvp(
      const Arrays& inputs,
      const Arrays& tangents,
      const std::vector<int>& argnums) override {
    return passes_.tangents(operands_of(inputs), argnums, tangents);
  }

  // One node for each slice, since the passes know one shape.
  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    std::vector<Arrays> slices;
    for (int slice = 0; slice < batch_size(inputs, axes); ++slice) {
      const Arrays own = slice_of_batch(inputs, axes, slice, stream());
      const Arrays values(own.end() - value_count_, own.end());
      slices.push_back(make(passes_, operands_of(own), values, stream()));
    }
    Arrays results;
    for (size_t i = 0; i < value_count_; ++i) {
      Arrays parts;
      for (const Arrays& slice : slices) {
        parts.push_back(slice[i]);
      }
      const size_t input = inputs.size() - value_count_ + i;
      results.push_back(
          parts.empty() ? batch_first(inputs[input], axes[input], 0, stream())
                        : mx::stack(parts, stream()));
    }
    return {results, std::vector<int>(value_count_, 0)};
  }

  const char* name() const override {
    return "TwoPass";
  }

 private:
  Passes passes_;
  size_t value_count_;

  ValueState state_of(
      const Arrays& values,
      const std::map<int, mx::array>& cotangents) const {
    if (!passes_.may_edit_graph || !is_pending(values[0])) {
      return ValueState::kKnown;
    }
    for (const mx::array& value : values) {
      for (const auto& [_, cotangent] : cotangents) {
        if (!can_wait_for(value, cotangent)) {
          return ValueState::kNeededFirst;
        }
      }
    }
    return ValueState::kNotNeededYet;
  }

  Arrays operands_of(const Arrays& inputs) const {
    return {inputs.begin(), inputs.end() - value_count_};
  }
};

} // namespace

Arrays two_pass(const Passes& passes, Arrays operands, mx::Stream stream) {
  const Arrays values = passes.forward(operands);
  return TwoPass::make(passes, std::move(operands), values, stream);
}

} // namespace mlx_losses
