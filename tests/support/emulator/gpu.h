// The kernels of the emulated GPU, which generated files register.
#pragma once

#include <map>
#include <string>

#include "tests/support/emulator/dispatch.h"

namespace emulator {

struct Thread {
  unsigned group_x, group_y, in_group;
};

using Entry = void (*)(const Arguments&, const Thread&);

// The running threadgroup's memory.
float* threadgroup_floats(size_t count);

// Of the running dispatch.
inline bool is_fast_path;

// By the name of the library, without its "_fast".
std::map<std::string, Entry>& entries();

} // namespace emulator
