// A device process that runs the CPU kernels, for another architecture.

#include <string>

#include "csrc/cpu/kernels.h"
#include "tests/emulator/dispatch.h"

using namespace mlx_losses;

// Takes the last type off a library's name.
static cpu::Type pop_type(std::string& name) {
  const std::string type = name.substr(name.rfind('_') + 1);
  name.resize(name.rfind('_'));
  return type == "float16" ? cpu::Type::float16
      : type == "bfloat16" ? cpu::Type::bfloat16
      : type == "int64"    ? cpu::Type::int64
                           : cpu::Type::float32;
}

static void run(const emulator::Arguments& arguments) {
  std::string name =
      arguments.dispatch.general_library().substr(sizeof "mlx_losses");
  const cpu::Type target = pop_type(name), input = pop_type(name);
  const Params& params = arguments.bytes<Params>(kSlots);
  const cpu::Buffers buffers{
      {arguments.buffer(kInputs), input},
      {arguments.buffer(kTargets), target},
      arguments.buffer(kWeights),
      arguments.buffer(kCotangent),
      arguments.buffer(kLoss),
      {arguments.buffer(kInputsGrad), input},
      {arguments.buffer(kTargetsGrad), target},
      arguments.buffer(kPartials)};
  cpu::find_kernel_baseline(name.c_str(), params)(
      params, buffers, 0, params.rows * params.parts);
}

int main() {
  return emulator::serve(run);
}
