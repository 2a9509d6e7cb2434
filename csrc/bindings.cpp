// The private module `mlx_losses._core`. Python has checked every argument.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "csrc/cpu/instruction_sets.h"
#include "csrc/cpu/threads.h"
#include "csrc/formulas/plain.h"
#include "csrc/gpu/source.h"
#include "csrc/launch.h"
#include "csrc/primitive.h"
#include "mlx/utils.h"

namespace mlx_losses {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using mx::array;

void bind_losses(nb::module_& m) {
  m.def(
      "apply",
      [](const std::string& name,
         const array& inputs,
         const array& targets,
         mx::Stream stream,
         bool plain,
         int row_axes,
         double label_smoothing,
         double eps) {
        return apply(
            name,
            inputs,
            targets,
            {row_axes, label_smoothing, eps},
            plain,
            stream);
      },
      "name"_a,
      "inputs"_a,
      "targets"_a,
      "stream"_a,
      "plain"_a,
      "row_axes"_a = 1,
      "label_smoothing"_a = 0.0,
      "eps"_a = 0.0);
  m.def("total", [](const array& x, mx::Stream s) {
    return plain::total(x, x.ndim(), s);
  });
  m.def("count", [](const array& x, mx::Stream s) {
    return plain::count(x, x.ndim(), x.dtype(), s);
  });
  m.def(
      "to_stream",
      [](mx::StreamOrDevice s) { return mx::to_stream(s); },
      "stream"_a.none());
  m.def("is_traced", [](const array& x) { return x.is_tracer(); });
  m.def("set_thread_count", cpu::set_thread_count);
}

// What the tests and the commands need to see of the inside.
void bind_inspection(nb::module_& m) {
  m.def("take_kernel_counts", [] {
    const KernelCounts counts = take_kernel_counts();
    return std::tuple{counts.loss_only, counts.with_gradients, counts.in_place};
  });
  m.def("instruction_sets", cpu::instruction_sets);
  m.def("use_instruction_set", cpu::use_instruction_set);
  m.def("replace_cpu", [](std::uintptr_t launcher) {
    replace_cpu(reinterpret_cast<Launcher*>(launcher));
  });
  nb::class_<gpu::Variant>(m, "Variant")
      .def_ro("kernel", &gpu::Variant::kernel)
      .def_ro("input_type", &gpu::Variant::input_type)
      .def_ro("target_type", &gpu::Variant::target_type)
      .def("name", &gpu::Variant::name)
      .def("metal_source", &gpu::Variant::metal_source)
      .def("cuda_header", &gpu::Variant::cuda_header)
      .def_static("cuda_arguments", &gpu::Variant::cuda_arguments)
      .def_static("cuda_body", &gpu::Variant::cuda_body);
  m.def("gpu_variants", gpu::all_variants);
}

} // namespace
} // namespace mlx_losses

NB_MODULE(_core, m) {
  mlx_losses::bind_losses(m);
  mlx_losses::bind_inspection(m);
}
