// The private module `mlx_losses._core`. Python has checked every argument.

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "csrc/cpu/instruction_sets.h"
#include "csrc/cpu/threads.h"
#include "csrc/formulas/plain.h"
#include "csrc/gpu/source.h"
#include "csrc/graph.h"
#include "csrc/launch.h"
#include "csrc/nested.h"
#include "csrc/pacing.h"
#include "csrc/primitive.h"
#include "csrc/reduction.h"
#include "csrc/two_pass.h"
#include "mlx/utils.h"

namespace mlx_losses {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using mx::array;

void bind_losses(nb::module_& m) {
  nb::enum_<Space>(m, "Space")
      .value("logits", kLogits)
      .value("log_probs", kLogProbs)
      .value("probs", kProbs);
  nb::class_<Side>(m, "Side")
      .def(
          nb::init<Space, double, double, bool>(),
          "space"_a = kLogits,
          "scale"_a = 1.0,
          "cap"_a = 0.0,
          "caps_infinity"_a = false)
      .def_prop_ro("gain", &Side::gain);
  nb::class_<Options>(m, "Options")
      .def(
          nb::init<
              int,
              Side,
              Side,
              double,
              double,
              double,
              double,
              int,
              bool>(),
          "row_axes"_a = 1,
          "inputs"_a = Side{},
          "targets"_a = Side{},
          "label_smoothing"_a = 0.0,
          "z_loss"_a = 0.0,
          "eps"_a = 0.0,
          "beta"_a = 0.5,
          "slices"_a = 1,
          "has_mask"_a = false);
  m.def("apply", mlx_losses::apply);
  m.def("total", mlx_losses::total);
  m.def("count_labels", count_labels);
  m.def("count", [](const array& x, mx::Dtype dtype, mx::Stream s) {
    return plain::count({x, s}, x.ndim(), dtype).array;
  });
  m.def(
      "to_stream",
      [](mx::StreamOrDevice s) { return mx::to_stream(s); },
      "stream"_a.none());
  m.def("is_traced", [](const array& x) { return x.is_tracer(); });
  m.def("set_thread_count", cpu::set_thread_count);
}

void bind_chunking(nb::module_& m) {
  m.def("after", after);
  m.def("refuse_vmap", refuse_vmap);
  m.def("nested_vjp", nested::vjp);
  nb::enum_<Values>(m, "Values")
      .value("known", Values::kKnown)
      .value("not_needed_yet", Values::kNotNeededYet)
      .value("needed_first", Values::kNeededFirst);
  m.def(
      "two_pass",
      [](decltype(Passes::forward) forward,
         decltype(Passes::backward) backward,
         Arrays operands,
         mx::Stream stream) {
        return two_pass({forward, backward}, std::move(operands), stream);
      });
}

void bind_graph(nb::module_& m) {
  nb::class_<Op>(m, "Op")
      .def_prop_ro("name", &Op::name)
      .def_prop_ro("stream", &Op::stream)
      .def_prop_ro("identity", &Op::identity)
      .def("settings", &Op::settings)
      .def("apply", &Op::apply);
  m.def("op_of", Op::of);
  m.def("inputs_of", [](const array& x) { return x.inputs(); });
  m.def("has_siblings", [](const array& x) { return !x.siblings().empty(); });
  m.def("identity", [](const array& x) { return x.id(); });
  m.def("broadcasts_constant", broadcasts_constant);
  m.def("depends_on", depends_on);
  m.def(
      "evaluate_early",
      evaluate_early,
      nb::call_guard<nb::gil_scoped_release>());
  m.def("is_shapeless", is_shapeless);
}

// What the tests and the commands need to see of the inside.
void bind_inspection(nb::module_& m) {
  // False if the two modules' nanobinds do not share their types.
  m.def("is_dtype", [](nb::handle x) { return nb::isinstance<mx::Dtype>(x); });
  m.def("kernels_under", [](const array& result) {
    std::vector<std::tuple<gpu::Variant, int64_t>> kernels;
    for (const Launch& launch : launches_under(result)) {
      kernels.emplace_back(gpu::Variant::of(launch), launch.params.classes);
    }
    return kernels;
  });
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
      .def_ro("lean", &gpu::Variant::lean)
      .def("cuda_thread_limit", &gpu::Variant::cuda_thread_limit)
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
  mlx_losses::bind_chunking(m);
  mlx_losses::bind_graph(m);
  mlx_losses::bind_inspection(m);
}
