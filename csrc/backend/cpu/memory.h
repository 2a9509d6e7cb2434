// Packs in memory, at any alignment.

template <typename Vector>
INLINE Vector read_vector(const void* from, int number) {
  Vector vector;
  __builtin_memcpy(
      &vector,
      static_cast<const char*>(from) + number * sizeof vector,
      sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void write_vector(void* to, int number, Vector vector) {
  __builtin_memcpy(
      static_cast<char*>(to) + number * sizeof vector, &vector, sizeof vector);
}

INLINE int item_size(Pointer pointer) {
  return pointer.type == Type::float32 ? 4 : 2;
}

INLINE char* address(Pointer pointer, int64_t index) {
  return static_cast<char*>(pointer.data) + index * item_size(pointer);
}

// The buffer may be unused, and so null.
INLINE Pointer advance(Pointer pointer, int64_t count) {
  const auto moved = std::uintptr_t(pointer.data) + count * item_size(pointer);
  return {reinterpret_cast<void*>(moved), pointer.type};
}

// For a kernel that only ever gets float32.
INLINE float* floats(Pointer pointer) {
  return static_cast<float*>(pointer.data);
}

enum class Intent { read, write };

// In bytes. The processor's own prefetcher stops at the end of each page.
constexpr int kReadAhead = 4096;
constexpr int kWriteAhead = 2048;

// Asks the cache for one pack, which may lie past the array's end. Reads go to
// the second level, which can have more of them under way.
template <Intent kIntent>
INLINE void prefetch(Pointer pointer, int64_t index, int bytes_ahead = 0) {
  constexpr int kLine = 64;
  constexpr bool kWrites = kIntent == Intent::write;
  const auto start = std::uintptr_t(advance(pointer, index).data) + bytes_ahead;
  UNROLL for (int offset = 0; offset < 4 * kPackSize; offset += kLine) {
    if (offset < 2 * kPackSize || pointer.type == Type::float32) {
      const auto line = reinterpret_cast<const void*>(start + offset);
      __builtin_prefetch(line, kWrites, kWrites ? 3 : 2);
    }
  }
}

INLINE Pack load(Pointer from, int64_t index) {
  const char* bytes = address(from, index);
  if (from.type == Type::float32) {
    RETURN_EACH(Pack, read_vector<Lanes>(bytes, i))
  } else if (from.type == Type::bfloat16) {
    RETURN_EACH(Pack, from_bfloat16(read_vector<Halves>(bytes, i)))
  } else {
    RETURN_EACH(Pack, from_float16(read_vector<Halves>(bytes, i)))
  }
}

INLINE float load_one(Pointer from, int64_t index) {
  if (from.type == Type::float32) {
    return read_vector<float>(address(from, index), 0);
  }
  const Halves all =
      read_vector<std::uint16_t>(address(from, index), 0) - Halves{};
  return (
      from.type == Type::bfloat16 ? from_bfloat16(all) : from_float16(all))[0];
}

INLINE void store(Pointer to, int64_t index, Pack values) {
  char* bytes = address(to, index);
  prefetch<Intent::write>(to, index, kWriteAhead);
  if (to.type == Type::float32) {
    EACH(write_vector(bytes, i, values.at[i]));
  } else if (to.type == Type::bfloat16) {
    write_vector(bytes, 0, to_bfloat16(values.at[0], values.at[1]));
    write_vector(bytes, 1, to_bfloat16(values.at[2], values.at[3]));
  } else {
    EACH(write_vector(bytes, i, to_float16(values.at[i])));
  }
}

// Copies less than a pack, in fixed sizes that compile to a few moves. A memcpy
// of any size would cost as much as a short row's arithmetic.
INLINE void copy_tail(void* to, const void* from, int bytes) {
  int done = 0;
  UNROLL for (int size = 2 * kPackSize; size >= 2; size /= 2) {
    if (bytes & size) {
      __builtin_memcpy(
          static_cast<char*>(to) + done,
          static_cast<const char*>(from) + done,
          size);
      done += size;
    }
  }
}

// Packs in float arrays of our own. Vector by vector, since GCC copies a whole
// struct in small pieces, which then stall the loads.
INLINE Pack get_pack(const float* from) {
  RETURN_EACH(Pack, read_vector<Lanes>(from, i))
}

INLINE void put_pack(float* to, Pack values) {
  EACH(write_vector(to, i, values.at[i]));
}

// A row's tail goes through a whole pack on the stack. Inlined in every pass,
// these two would double the time to compile.
NOINLINE void
read_tail(float* to, Pointer from, int64_t index, int end, float padding) {
  float staged[kPackSize] = {};
  copy_tail(staged, address(from, index), end * item_size(from));
  const Pack values = load({staged, from.type}, 0);
  put_pack(to, where(pack_indices() < float(end), values, padding));
}

NOINLINE void
write_tail(Pointer to, int64_t index, int end, const float* from) {
  float staged[kPackSize];
  store({staged, to.type}, 0, get_pack(from));
  copy_tail(address(to, index), staged, end * item_size(to));
}

// Packs are not aligned here, so a range always starts at element 0.
INLINE Pack
load_range(Pointer from, int64_t index, int, int end, float padding) {
  float tail[kPackSize];
  read_tail(tail, from, index, end, padding);
  return get_pack(tail);
}

INLINE void store_range(Pointer to, int64_t index, int, int end, Pack values) {
  float tail[kPackSize];
  put_pack(tail, values);
  write_tail(to, index, end, tail);
}

INLINE void store_one(Pointer to, int64_t index, float value) {
  store_range(to, index, 0, 1, filled(value));
}

// Buffers that are always float32.

INLINE Pack load(float* from, int64_t index) {
  return load({from, Type::float32}, index);
}

INLINE void store(float* to, int64_t index, Pack values) {
  store({to, Type::float32}, index, values);
}

INLINE Pack
load_range(float* from, int64_t index, int first, int end, float padding) {
  return load_range({from, Type::float32}, index, first, end, padding);
}

INLINE void
store_range(float* to, int64_t index, int first, int end, Pack values) {
  store_range({to, Type::float32}, index, first, end, values);
}
