// One dispatch, as it travels down a pipe to the device process and back.
//
// The device gets its own copy of each buffer, exactly as long and as aligned
// as on a GPU, so sanitizers see every stray access.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <new>
#include <string>

namespace emulator {

// Metal's limits.
constexpr int kMaxBuffers = 31;
constexpr size_t kMaxThreadgroupBytes = 32 << 10;

struct Block {
  size_t size;
  size_t misalignment; // From 16 bytes.
};

struct Dispatch {
  char library[96];
  unsigned width, height, threads;
  int block_count;
  Block blocks[kMaxBuffers];
  int block_at[kMaxBuffers]; // For each buffer index; -1 if nothing is bound.

  std::string general_library() const {
    const std::string name = library;
    return name.substr(0, name.rfind("_fast"));
  }
};

inline void require(bool condition, const char* fault) {
  if (!condition) {
    std::fprintf(stderr, "emulator: %s\n", fault);
    std::abort();
  }
}

// A dispatch in the device's memory.
struct Arguments {
  Dispatch dispatch;
  char* data[kMaxBuffers];

  // Converts to whichever pointer the kernel declares.
  struct Pointer {
    void* address;
    size_t size;

    template <typename T>
    operator T*() const {
      // As Metal's validation layer does, even for an unused argument.
      require(size >= sizeof(T), "a buffer is shorter than one element");
      return static_cast<T*>(address);
    }
  };

  Pointer buffer(int index) const {
    require(dispatch.block_at[index] >= 0, "a buffer is not bound");
    const int block = dispatch.block_at[index];
    return {data[block], dispatch.blocks[block].size};
  }

  template <typename T>
  const T& bytes(int index) const {
    const Pointer value = buffer(index);
    require(
        value.size == sizeof(T), "host and kernel disagree on a struct's size");
    return *static_cast<const T*>(value);
  }
};

// A device's main loop: each dispatch from stdin goes through `run`, and its
// blocks go back to stdout.
inline int serve(void (*run)(const Arguments&)) {
  constexpr std::align_val_t kAlignment{16};
  Arguments arguments;
  Dispatch& dispatch = arguments.dispatch;
  while (std::fread(&dispatch, sizeof dispatch, 1, stdin)) {
    for (int i = 0; i < dispatch.block_count; ++i) {
      const auto [size, misalignment] = dispatch.blocks[i];
      arguments.data[i] =
          static_cast<char*>(operator new(misalignment + size, kAlignment)) +
          misalignment;
      require(
          std::fread(arguments.data[i], size, 1, stdin),
          "a block is cut short");
    }
    run(arguments);
    for (int i = 0; i < dispatch.block_count; ++i) {
      std::fwrite(arguments.data[i], dispatch.blocks[i].size, 1, stdout);
      operator delete(
          arguments.data[i] - dispatch.blocks[i].misalignment, kAlignment);
    }
    std::fflush(stdout);
  }
  return 0;
}

} // namespace emulator
