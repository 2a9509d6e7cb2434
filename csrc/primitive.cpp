// FusedLoss: its shapes and its evaluation. The transforms are in
// transforms.cpp.

#include "csrc/primitive.h"

#include <atomic>
#include <sstream>

#include "csrc/fusion.h"
#include "csrc/launch.h"
#include "csrc/plan.h"
#include "mlx/ops.h"
#include "mlx/utils.h"

namespace mlx_losses {
namespace {

std::atomic<int> loss_only_count, with_gradients_count, in_place_count;

Params plan(const Options& options, const mx::array& inputs, int64_t results) {
  Params params = options.row_axes == 0
      ? plan_rows(1, results, true)
      : plan_rows(results, inputs.size() / results, false);
  params.label_smoothing = options.label_smoothing;
  params.eps = options.eps;
  return params;
}

// MLX's own buffers are aligned; a borrowed one may start anywhere.
bool is_aligned(const mx::array& array) {
  return array.size() == 0 ||
      (array.offset() % 16 == 0 && array.data_shared_ptr()->is_owned());
}

// Nothing if there is nothing to compute.
std::optional<Launch> prepare(
    const Loss& loss,
    const std::vector<int>& wanted,
    const Arrays& operands,
    Arrays& outputs) {
  for (auto& output : outputs) {
    if (output.size() == 0) {
      output.set_data(mx::allocator::malloc(0));
    }
  }
  if (outputs[0].size() == 0) {
    return std::nullopt;
  }

  Params params = plan(loss.options, operands[0], outputs[0].size());
  params.aligned = std::all_of(operands.begin(), operands.end(), is_aligned);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const bool in_place = fusion::is_donatable(operands, wanted[i], outputs);
    if (in_place) {
      outputs[i + 1].copy_shared_buffer(operands[wanted[i]]);
      ++in_place_count;
    }
    (wanted[i] == kInputs ? params.inputs_grad : params.targets_grad) =
        in_place ? kInPlace : kNewBuffer;
  }
  ++(wanted.empty() ? loss_only_count : with_gradients_count);

  Launch launch{
      loss.name, operands[0].dtype(), operands[1].dtype(), params, {}};
  auto bind = [&](int slot, const mx::array& array) {
    if (array.size() > 0) {
      launch.arrays[slot] = array;
    }
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    bind(kInputs + i, operands[i]);
  }
  bind(kLoss, outputs[0]);
  for (size_t i = 0; i < wanted.size(); ++i) {
    bind(kInputsGrad + wanted[i], outputs[i + 1]);
  }
  if (params.stages > 1) {
    const mx::Shape shape{int(params.rows), kMaxPartials, params.parts};
    bind(kPartials, mx::array(shape, mx::float32, nullptr, {}));
  }
  return launch;
}

} // namespace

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
  const bool labels = operands[1].dtype() == mx::int64;
  for (size_t i = 1; i < operands.size(); ++i) {
    const mx::Shape& expected = i == kTargets && !labels ? whole : rows;
    if (operands[i].shape() != expected) {
      std::ostringstream message;
      mx::operator<<(
          message << "[" << loss_.name << "] Inputs of shape ", whole);
      mx::operator<<(
          message << " need " << (i == kTargets ? "targets" : "a cotangent")
                  << " of shape ",
          expected);
      mx::operator<<(message << ", not ", operands[i].shape()) << ".";
      throw std::invalid_argument(message.str());
    }
  }
  std::vector<mx::Shape> shapes{rows};
  shapes.insert(shapes.end(), wanted_.size(), whole);
  return shapes;
}

void FusedLoss::eval_cpu(const Arrays& operands, Arrays& outputs) {
  if (auto launch = prepare(loss_, wanted_, operands, outputs)) {
    run(std::move(*launch), stream());
  }
}

// `run` picks the back end by the stream.
void FusedLoss::eval_gpu(const Arrays& operands, Arrays& outputs) {
  eval_cpu(operands, outputs);
}

KernelCounts take_kernel_counts() {
  return {
      loss_only_count.exchange(0),
      with_gradients_count.exchange(0),
      in_place_count.exchange(0)};
}

} // namespace mlx_losses
