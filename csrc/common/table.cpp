#include "csrc/common/table.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace mlx_losses {
namespace {

auto find_by_name(const auto& table, std::string_view name, const char* what) {
  const auto found = std::ranges::find_if(
      table, [&](const auto& row) { return row.name == name; });
  if (found == std::end(table)) {
    throw std::logic_error(
        std::string("There is no ") + what + " " + std::string(name) + ".");
  }
  return found;
}

} // namespace

bool Loss::takes(Buffer operand) const {
  return std::ranges::count(needed, operand) > 0 ||
      std::ranges::count(optional, operand) > 0;
}

const std::vector<Loss>& all_losses() {
  enum { NO_KERNEL, GENERAL_PATH, BOTH_PATHS, ALL_PATHS, LATTICE };
#define TABLE_ROW(name, paths, ...) \
  {#name, paths != NO_KERNEL, paths == LATTICE, __VA_ARGS__},
  static const std::vector<Loss> losses{FOR_EACH_LOSS(TABLE_ROW)};
#undef TABLE_ROW
  return losses;
}

const Loss& find_loss(std::string_view name) {
  return *find_by_name(all_losses(), name, "loss");
}

Buffer find_buffer(std::string_view name) {
  return Buffer(find_by_name(kBuffers, name, "buffer") - kBuffers);
}

} // namespace mlx_losses
