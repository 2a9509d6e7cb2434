// The kernels of the emulated GPU, which generated files register.
#pragma once

#include <map>
#include <string>

#include "tests/emulator/dispatch.h"

namespace emulator {

struct Thread {
  unsigned group_x, group_y, in_group;
  Arguments::Pointer threadgroup_memory;
};

using Entry = void (*)(const Arguments&, const Thread&);

// By the name of the library.
std::map<std::string, Entry>& entries();

} // namespace emulator
