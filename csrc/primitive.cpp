// FusedLoss: its shapes and its evaluation. The transforms are in
// transforms.cpp.

#include "csrc/primitive.h"

#include <atomic>
#include <sstream>

#include "csrc/fusion.h"
#include "csrc/graph.h"
#include "csrc/ownership.h"
#include "csrc/plan.h"
#include "mlx/ops.h"
#include "mlx/utils.h"

namespace mlx_losses {
namespace {

std::atomic<int> loss_only_count, with_gradients_count, in_place_count;

Params plan(const Loss& loss, const mx::array& inputs, int64_t results) {
  const int64_t rows = results / (loss.form == kLabelsToColumns ? kColumns : 1);
  Params params = loss.form == kElements
      ? plan_rows(1, results, true)
      : plan_rows(rows, inputs.size() / rows, false);
  const Options& options = loss.options;
  params.inputs_space = options.inputs.space;
  params.targets_space = options.targets.space;
  params.inputs_gain = options.inputs.gain();
  params.inputs_squeeze = options.inputs.squeeze();
  params.targets_gain = options.targets.gain();
  params.targets_squeeze = options.targets.squeeze();
  params.inputs_cap_infinity = options.inputs.caps_infinity;
  params.targets_cap_infinity = options.targets.caps_infinity;
  params.label_smoothing = options.label_smoothing;
  params.slices = options.slices;
  params.has_mask = options.has_mask;
  params.z_loss = options.z_loss;
  params.eps = options.eps;
  params.beta = options.beta;
  params.one_minus_beta = 1 - options.beta;
  return params;
}

// MLX's own buffers are aligned; a borrowed one may start anywhere.
bool is_aligned(const mx::array& array) {
  return array.size() == 0 || (array.offset() % 16 == 0 && owns_memory(array));
}

} // namespace

Launch FusedLoss::describe(const Arrays& operands, const mx::array& loss)
    const {
  return {
      loss_.name,
      operands[kInputs].dtype(),
      operands[kTargets].dtype(),
      plan(loss_, operands[kInputs], loss.size()),
      {}};
}

std::optional<Launch> FusedLoss::prepare(
    const Arrays& operands,
    Arrays& outputs) const {
  for (auto& output : outputs) {
    if (output.size() == 0) {
      output.set_data(mx::allocator::malloc(0));
    }
  }
  if (outputs[0].size() == 0) {
    return std::nullopt;
  }

  Launch launch = describe(operands, outputs[0]);
  Params& params = launch.params;
  params.aligned = std::all_of(operands.begin(), operands.end(), is_aligned);
  for (size_t i = 0; i < wanted_.size(); ++i) {
    const bool in_place = fusion::is_donatable(operands, wanted_[i], outputs);
    if (in_place) {
      outputs[i + 1].copy_shared_buffer(operands[wanted_[i]]);
      ++in_place_count;
    }
    (wanted_[i] == kInputs ? params.inputs_grad : params.targets_grad) =
        in_place ? kInPlace : kNewBuffer;
  }
  ++(wanted_.empty() ? loss_only_count : with_gradients_count);

  auto bind = [&](int slot, const mx::array& array) {
    if (array.size() > 0) {
      launch.arrays[slot] = array;
    }
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    bind(slot_of(i, operands), operands[i]);
  }
  params.has_class_weights = launch.arrays[kWeights] && !params.has_mask;
  bind(kLoss, outputs[0]);
  for (size_t i = 0; i < wanted_.size(); ++i) {
    bind(kInputsGrad + wanted_[i], outputs[i + 1]);
  }
  if (params.stages > 1) {
    const mx::Shape shape{int(params.rows), kMaxPartials, params.parts};
    bind(kPartials, mx::array(shape, mx::float32, nullptr, {}));
  }
  return launch;
}

Arrays FusedLoss::make(
    const Loss& loss,
    Arrays operands,
    const std::vector<int>& wanted,
    mx::Stream stream) {
  // In the graph, because MLX does not export what would copy during `eval`.
  for (auto& operand : operands) {
    operand = mx::contiguous(operand, false, stream);
  }
  std::vector<mx::Dtype> dtypes{mx::float32};
  for (int operand : wanted) {
    dtypes.push_back(operands[operand].dtype());
  }
  auto primitive = std::make_shared<FusedLoss>(stream, loss, wanted);
  return mx::array::make_arrays(
      primitive->output_shapes(operands), dtypes, primitive, operands);
}

// A shapeless compiled function comes here with shapes that no Python check has
// seen, and a kernel would read out of bounds if they disagreed.
std::vector<mx::Shape> FusedLoss::output_shapes(const Arrays& operands) {
  const mx::Shape& whole = operands[0].shape();
  const mx::Shape rows(whole.begin(), whole.end() - loss_.options.row_axes);
  mx::Shape result = rows;
  if (loss_.form == kLabelsToColumns) {
    result.push_back(kColumns);
  }
  for (size_t i = 1; i < operands.size(); ++i) {
    const Slot slot = slot_of(i, operands);
    const auto [name, expected] = slot == kTargets
        ? std::pair{"targets", takes_labels(loss_.form) ? rows : whole}
        : slot == kCotangent ? std::pair{"a cotangent", result}
        : loss_.options.has_mask
        ? std::pair{"a mask", rows}
        : std::pair{"class_weights", mx::Shape{whole.back()}};
    if (operands[i].shape() != expected) {
      std::ostringstream message;
      mx::operator<<(
          message << "[" << loss_.name << "] Inputs of shape ", whole);
      mx::operator<<(message << " need " << name << " of shape ", expected);
      mx::operator<<(message << ", not ", operands[i].shape()) << ".";
      throw std::invalid_argument(message.str());
    }
  }
  std::vector<mx::Shape> shapes{result};
  shapes.insert(shapes.end(), wanted_.size(), whole);
  return shapes;
}

void FusedLoss::eval_cpu(const Arrays& operands, Arrays& outputs) {
  if (auto launch = prepare(operands, outputs)) {
    run(std::move(*launch), stream());
  }
}

// `run` picks the back end by the stream.
void FusedLoss::eval_gpu(const Arrays& operands, Arrays& outputs) {
  eval_cpu(operands, outputs);
}

std::vector<Launch> launches_under(const mx::array& result) {
  std::vector<Launch> launches;
  for (const mx::array& node : nodes_under({result})) {
    const auto* fused = dynamic_cast<const FusedLoss*>(&node.primitive());
    if (const mx::array loss = node.outputs()[0]; fused && loss.size() > 0) {
      launches.push_back(fused->describe(node.inputs(), loss));
    }
  }
  return launches;
}

KernelCounts take_kernel_counts() {
  return {
      loss_only_count.exchange(0),
      with_gradients_count.exchange(0),
      in_place_count.exchange(0)};
}

} // namespace mlx_losses
