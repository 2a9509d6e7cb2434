#include "csrc/loss/batch_sum.h"

#include <numeric>

#include "csrc/backend/launch.h"
#include "csrc/reference/arithmetic.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace mlx_losses {
namespace {

// Adds up floats, or counts labels, in ordinary ops.
mx::array by_reference(const mx::array& array, mx::Stream stream) {
  const reference::Tensor x{array, stream};
  if (array.dtype() != mx::int64) {
    return reference::total(x, array.ndim()).array;
  }
  const mx::array count = mx::sum((-1 < x).array, stream);
  return mx::astype(
      mx::maximum(count, mx::array(1), stream), mx::float32, stream);
}

float total_of(const float* values, size_t size) {
  // Several sums at a time, which the compiler turns into vectors.
  std::array<double, 8> sums{};
  size_t i = 0;
  for (; i + sums.size() <= size; i += sums.size()) {
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += values[i + lane];
    }
  }
  const double most = std::accumulate(sums.begin(), sums.end(), 0.0);
  return std::accumulate(values + i, values + size, most);
}

float count_of(const int64_t* labels, size_t size) {
  uint64_t ignored = 0;
  for (size_t i = 0; i < size; ++i) {
    ignored += uint64_t(labels[i]) >> 63;
  }
  return std::max<uint64_t>(size - ignored, 1);
}

class BatchSum : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;

  static mx::array
  make(const mx::array& x, bool use_formula, mx::Stream stream) {
    const bool fits = x.dtype() == mx::float32 || x.dtype() == mx::int64;
    if (use_formula || !fits || stream.device != mx::Device::cpu) {
      return by_reference(x, stream);
    }
    return mx::array(
        {},
        mx::float32,
        std::make_shared<BatchSum>(stream),
        {mx::contiguous(x, false, stream)});
  }

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    const mx::array& x = inputs[0];
    output.set_data(mx::allocator::malloc(output.nbytes()));
    cpu::when_done(
        stream(),
        [result = output.data<float>(),
         data = x.size() ? x.data<void>() : nullptr,
         size = x.size(),
         counts = x.dtype() == mx::int64] {
          *result = counts ? count_of(static_cast<const int64_t*>(data), size)
                           : total_of(static_cast<const float*>(data), size);
        });
  }

  void eval_gpu(const Arrays&, mx::array&) override {
    throw std::logic_error("BatchSum runs on the CPU only.");
  }

  Arrays vjp(
      const Arrays& inputs,
      const Arrays& cotangents,
      const std::vector<int>&,
      const Arrays&) override {
    return {mx::broadcast_arrays({cotangents[0], inputs[0]}, stream())[0]};
  }

  Arrays jvp(const Arrays&, const Arrays& tangents, const std::vector<int>&)
      override {
    return {make(tangents[0], false, stream())};
  }

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    auto each = [&](const mx::array& x) { return by_reference(x, stream()); };
    return {{mx::vmap(each, axes[0])(inputs[0])}, {0}};
  }

  std::vector<mx::Shape> output_shapes(const Arrays&) override {
    return {{}};
  }

  const char* name() const override {
    return "BatchSum";
  }
};

} // namespace

mx::array total(const mx::array& x, bool use_formula, mx::Stream stream) {
  return BatchSum::make(x, use_formula, stream);
}

mx::array
count_labels(const mx::array& labels, bool use_formula, mx::Stream stream) {
  return BatchSum::make(mx::stop_gradient(labels, stream), use_formula, stream);
}

} // namespace mlx_losses
