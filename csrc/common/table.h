// The list of buffers and the table of losses in metal/, as data for the host.
#pragma once

#include <string_view>
#include <vector>

#include "csrc/common/interface.h"

namespace mlx_losses {

enum class Element { kInput, kTarget, kFloat, kInteger, kIndex, kBoolean };

struct BufferInfo {
  const char* name;
  Element element;
  Extent extent;
};

#define BUFFER_INFO(number, name, Type, extent) \
  {#name, Element::k##Type, extent},
constexpr BufferInfo kBuffers[] = {FOR_EACH_BUFFER(BUFFER_INFO)};
#undef BUFFER_INFO

constexpr bool is_written(int buffer) {
  return buffer >= kResult;
}

// One row of the table.
struct Loss {
  const char* name;
  bool has_kernel;
  bool is_lattice;
  std::vector<Buffer> needed;
  std::vector<Buffer> optional;
  int gradients; // How many of kInputs and kTargets can have one.
  int columns; // Or kElementwise, or kListed.

  bool takes(Buffer operand) const;
};

const std::vector<Loss>& all_losses();

// These throw for an unknown name.
const Loss& find_loss(std::string_view name);
Buffer find_buffer(std::string_view name);

} // namespace mlx_losses
