// A launch's buffers, with the types that metal/interface/buffers.h gives them.

// To floats whose type is known only at run time.
struct Pointer {
  void* data;
  Type type;
};

// Any pack can be loaded at any time, so there is nothing to hold.
struct Reader {
  INLINE void fetch(auto, Pointer) const {}

  INLINE Pack read(auto cursor, Pointer from, float padding) const {
    return cursor.read(from, padding);
  }
};

struct Buffers {
  enum { kBatch = 0 };
  using InputsReader = Reader;
  using TargetsReader = Reader;

  using InputPointer = Pointer;
  using TargetPointer = Pointer;
  using FloatPointer = float*;
  using IntegerPointer = const int64_t*;
  using IndexPointer = const int32_t*;
  using BooleanPointer = const bool*;

#define BUFFER_FIELD(number, name, Element, extent) Element##Pointer name;
  FOR_EACH_BUFFER(BUFFER_FIELD)
};

INLINE Buffers typed(const Memory& memory) {
  auto Input = [&](void* data) { return Pointer{data, memory.input_type}; };
  auto Target = [&](void* data) { return Pointer{data, memory.target_type}; };
  using Float = Buffers::FloatPointer;
  using Integer = Buffers::IntegerPointer;
  using Index = Buffers::IndexPointer;
  using Boolean = Buffers::BooleanPointer;
#define TYPED(number, name, Element, extent) Element(memory.buffers[number]),
  return {FOR_EACH_BUFFER(TYPED)};
}
