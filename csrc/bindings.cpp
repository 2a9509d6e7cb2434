// The private module `mlx_losses._core`. Python has checked every argument.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "csrc/cpu/instruction_sets.h"
#include "csrc/cpu/threads.h"
#include "csrc/formulas/formulas.h"
#include "csrc/formulas/plain.h"
#include "csrc/gpu/source.h"
#include "csrc/primitive.h"
#include "mlx/utils.h"

namespace mlx_losses {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using mx::array;

array cross_entropy(const array& logits, const array& targets, double label_smoothing, bool plain, mx::Stream stream) {
  Loss loss = targets.dtype() == mx::int64
      ? Loss{"cross_entropy", plain::cross_entropy}
      : Loss{nullptr, plain::soft_cross_entropy};
  loss.label_smoothing = label_smoothing;
  return apply(loss, logits, targets, plain, stream);
}

Loss kl_in(const std::string& space, int row_axes, bool elementwise) {
  if (space == "logits") {
    return elementwise ? Loss{nullptr, plain::kl_logits_terms, row_axes}
                       : Loss{row_axes > 0 ? "kl_logits" : nullptr, plain::kl_logits, row_axes};
  }
  const bool probs = space == "probs";
  const Loss::Formula formula = probs ? plain::kl_probs : plain::kl_log_probs;
  if (elementwise || row_axes == 0) {
    return {probs ? "kl_probs_elementwise" : "kl_log_probs_elementwise", formula, 0};
  }
  return {probs ? "kl_probs" : "kl_log_probs", formula, row_axes};
}

array kl_div(
    const array& inputs,
    const array& targets,
    const std::string& space,
    int row_axes,
    bool elementwise,
    double eps,
    bool plain,
    mx::Stream stream) {
  Loss loss = kl_in(space, row_axes, elementwise);
  loss.eps = eps;
  return apply(loss, inputs, targets, plain, stream);
}

void bind_losses(nb::module_& m) {
  m.def("cross_entropy", cross_entropy);
  m.def("kl_div", kl_div);
  m.def("total", [](const array& x, mx::Stream s) { return plain::total(x, x.ndim(), s); });
  m.def("count", [](const array& x, mx::Stream s) { return plain::count(x, x.ndim(), x.dtype(), s); });
  m.def("to_stream", [](mx::StreamOrDevice s) { return mx::to_stream(s); }, "stream"_a.none());
  m.def("is_traced", [](const array& x) { return x.is_tracer(); });
  m.def("set_thread_count", cpu::set_thread_count);
}

// What the tests and the benchmark need to see of the inside.
void bind_inspection(nb::module_& m) {
  m.def("take_kernel_counts", [] {
    const KernelCounts counts = take_kernel_counts();
    return std::tuple{counts.loss_only, counts.with_gradients, counts.in_place};
  });
  m.def("instruction_sets", cpu::instruction_sets);
  m.def("use_instruction_set", cpu::use_instruction_set);
  m.def("use_kernels_at", [](std::uintptr_t address) {
    cpu::use_kernels(reinterpret_cast<cpu::FindKernel>(address));
  });
  nb::class_<gpu::Variant>(m, "Variant")
      .def_ro("kernel", &gpu::Variant::kernel)
      .def_ro("input_type", &gpu::Variant::input_type)
      .def_ro("target_type", &gpu::Variant::target_type)
      .def("name", &gpu::Variant::name)
      .def("metal_source", &gpu::Variant::metal_source)
      .def("cuda_header", &gpu::Variant::cuda_header)
      .def_static("cuda_body", &gpu::Variant::cuda_body);
  m.def("gpu_variants", gpu::all_variants);
}

} // namespace
} // namespace mlx_losses

NB_MODULE(_core, m) {
  mlx_losses::bind_losses(m);
  mlx_losses::bind_inspection(m);
}
