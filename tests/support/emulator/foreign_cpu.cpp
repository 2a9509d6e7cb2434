// A device process that runs the CPU kernels, for another architecture.

#include <optional>
#include <string>

#include "csrc/backend/cpu/kernels.h"
#include "tests/support/emulator/dispatch.h"

using namespace mlx_losses;

// Takes the last type off a library's name, if it ends with one.
static std::optional<cpu::Type> pop_type(std::string& name) {
  const std::string type = name.substr(name.rfind('_') + 1);
  if (type.find("float") == type.npos) {
    return std::nullopt;
  }
  name.resize(name.rfind('_'));
  return type == "float16" ? cpu::Type::float16
      : type == "bfloat16" ? cpu::Type::bfloat16
                           : cpu::Type::float32;
}

static void run(const emulator::Arguments& arguments) {
  std::string name =
      arguments.dispatch.general_library().substr(sizeof "mlx_losses");
  const cpu::Type last = *pop_type(name);
  cpu::Memory memory{{}, pop_type(name).value_or(last), last};
  for (int buffer = 0; buffer < kBufferCount; ++buffer) {
    memory.buffers[buffer] = arguments.buffer(buffer).address;
  }
  const Params& params = arguments.bytes<Params>(kBufferCount);
  cpu::find_kernel_baseline(name.c_str(), params)(
      params, memory, 0, params.rows * params.parts);
}

int main() {
  return emulator::serve(run);
}
