// Packs in memory, at any alignment.

template <typename Vector>
INLINE Vector read_vector(const char* from, int number) {
  Vector vector;
  __builtin_memcpy(&vector, from + number * sizeof vector, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void write_vector(char* to, int number, Vector vector) {
  __builtin_memcpy(to + number * sizeof vector, &vector, sizeof vector);
}

INLINE int item_size(Pointer pointer) {
  return pointer.type == Type::float32 ? 4 : 2;
}

INLINE char* address(Pointer pointer, int64_t index) {
  return static_cast<char*>(pointer.data) + index * item_size(pointer);
}

// The processor's own prefetcher stops at the end of each page.
template <bool kWrites>
INLINE void prefetch_ahead(const char* bytes) {
  constexpr int kDistance = 2048, kLine = 64;
  UNROLL for (int line = 0; line < 4 * kPackSize / kLine; ++line) {
    const auto ahead = std::uintptr_t(bytes) + kDistance + line * kLine;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), kWrites);
  }
}

INLINE Pack load(Pointer from, int64_t index) {
  const char* bytes = address(from, index);
  prefetch_ahead<false>(bytes);
  if (from.type == Type::float32) {
    RETURN_EACH(Pack, read_vector<Lanes>(bytes, i))
  } else if (from.type == Type::bfloat16) {
    RETURN_EACH(Pack, from_bfloat16(read_vector<Halves>(bytes, i)))
  } else {
    RETURN_EACH(Pack, from_float16(read_vector<Halves>(bytes, i)))
  }
}

INLINE void store(Pointer to, int64_t index, Pack values) {
  char* bytes = address(to, index);
  prefetch_ahead<true>(bytes);
  if (to.type == Type::float32) {
    EACH(i) write_vector(bytes, i, values.at[i]);
  } else if (to.type == Type::bfloat16) {
    EACH(i) write_vector(bytes, i, to_bfloat16(values.at[i]));
  } else {
    EACH(i) write_vector(bytes, i, to_float16(values.at[i]));
  }
}

// Fixed sizes compile to a few moves; a memcpy of any size costs as much as a
// short row's arithmetic.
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

// A row's tail goes through a whole pack on the stack. Packs are not aligned
// here, so there is no head and the first slot is always 0.
// Inlined in every sweep, these would triple the time to compile.
NOINLINE Pack
load_slots(Pointer from, int64_t index, int, int end, float padding) {
  Pack staged{};
  copy_tail(&staged, address(from, index), end * item_size(from));
  return where(
      slot_numbers() < float(end), load({&staged, from.type}, 0), padding);
}

NOINLINE void
store_slots(Pointer to, int64_t index, int, int end, Pack values) {
  Pack staged;
  store({&staged, to.type}, 0, values);
  copy_tail(address(to, index), &staged, end * item_size(to));
}

// Buffers that are always float32.

INLINE Pack load(float* from, int64_t index) {
  return load({from, Type::float32}, index);
}

INLINE void store(float* to, int64_t index, Pack values) {
  store({to, Type::float32}, index, values);
}

INLINE Pack
load_slots(float* from, int64_t index, int first, int end, float padding) {
  return load_slots({from, Type::float32}, index, first, end, padding);
}

INLINE void
store_slots(float* to, int64_t index, int first, int end, Pack values) {
  store_slots({to, Type::float32}, index, first, end, values);
}

INLINE int64_t load_label(Pointer labels, int64_t row) {
  return static_cast<const int64_t*>(labels.data)[row];
}
