// Packs in device memory. A whole pack moves 16 bytes at a time.

template <typename T>
struct alignas(16) Block {
  T at[kPackSize];
};

template <typename T>
INLINE Pack load(device T* from, int64_t index) {
  const Block<T> block = *reinterpret_cast<device Block<T>*>(from + index);
  RETURN_EACH(Pack, static_cast<float>(block.at[i]))
}

template <typename T>
INLINE Pack
load_through(device T* from, threadgroup Block<T>* slot, bool fills) {
  Block<T> block;
  if (fills) {
    block = *reinterpret_cast<device Block<T>*>(from);
    *slot = block;
  } else {
    block = *slot;
  }
  RETURN_EACH(Pack, static_cast<float>(block.at[i]))
}

// A pack of inputs that stays in a slot of threadgroup memory after its first
// reading. Each slot is one thread's own, so it needs no barrier.
template <typename Buffers>
INLINE Pack load_kept(Buffers buffers, int64_t index, int slot, bool is_first) {
  return load_through(buffers.inputs + index, buffers.kept + slot, is_first);
}

template <typename T>
INLINE void store(device T* to, int64_t index, Pack values) {
  Block<T> block;
  EACH(i) block.at[i] = static_cast<T>(values.at[i]);
  *reinterpret_cast<device Block<T>*>(to + index) = block;
}

// The loops cover every slot, so that they unroll and packs stay in registers.
template <typename T>
INLINE Pack
load_slots(device T* from, int64_t index, int first, int end, float padding) {
  RETURN_EACH(
      Pack,
      first <= i && i < end ? static_cast<float>(from[index + i]) : padding)
}

template <typename T>
INLINE void
store_slots(device T* to, int64_t index, int first, int end, Pack values) {
  EACH(i) {
    if (first <= i && i < end) {
      to[index + i] = static_cast<T>(values.at[i]);
    }
  }
}

INLINE int64_t load_label(device int64_t* labels, int64_t row) {
  return labels[row];
}
