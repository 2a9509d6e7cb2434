// The kernels of the emulated GPU, which generated files register.
#pragma once

#include <map>
#include <string>

#include "tests/emulator/dispatch.h"

namespace emulator {

struct Thread {
  unsigned group_x, group_y, in_group;
};

using Entry = void (*)(const Arguments&, const Thread&);

// The running threadgroup's one array.
float* threadgroup_floats(size_t count);

// Of the running dispatch.
inline bool lean;

// By the name of the library, without its "_lean".
std::map<std::string, Entry>& entries();

} // namespace emulator
