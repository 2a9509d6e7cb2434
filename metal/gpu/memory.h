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
INLINE float load_one(device T* from, int64_t index) {
  return static_cast<float>(from[index]);
}

template <typename T>
INLINE Pack
load_through(device T* from, threadgroup Block<T>* cached, bool fills) {
  Block<T> block;
  if (fills) {
    block = *reinterpret_cast<device Block<T>*>(from);
    *cached = block;
  } else {
    block = *cached;
  }
  RETURN_EACH(Pack, static_cast<float>(block.at[i]))
}

// Loads a pack of inputs through block number `block` of threadgroup memory,
// which the first pass fills. A block is one thread's own, so needs no barrier.
template <typename Buffers>
INLINE Pack
load_cached_inputs(Buffers buffers, int64_t index, int block, bool is_first) {
  return load_through(buffers.inputs + index, buffers.cache + block, is_first);
}

template <typename T>
INLINE void store(device T* to, int64_t index, Pack values) {
  Block<T> block;
  EACH(i) block.at[i] = static_cast<T>(values.at[i]);
  *reinterpret_cast<device Block<T>*>(to + index) = block;
}

// These two move elements `first` up to `end` of a pack. Their loops cover all
// of it, so that they unroll and the pack stays in registers.
template <typename T>
INLINE Pack
load_range(device T* from, int64_t index, int first, int end, float padding) {
  RETURN_EACH(
      Pack,
      first <= i && i < end ? static_cast<float>(from[index + i]) : padding)
}

template <typename T>
INLINE void
store_range(device T* to, int64_t index, int first, int end, Pack values) {
  EACH(i) {
    if (first <= i && i < end) {
      to[index + i] = static_cast<T>(values.at[i]);
    }
  }
}
