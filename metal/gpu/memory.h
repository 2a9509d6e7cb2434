// Packs in device memory. A whole pack moves 16 bytes at a time.

template <typename T>
struct alignas(16) Block {
  T at[kPackSize];
};

// The same bytes, as they are held between a load and its use. The compiler
// would give each half of a Block a register of its own.
template <typename T>
struct alignas(16) Words {
  unsigned at[kPackSize * sizeof(T) / 4];
};

template <typename T>
INLINE Words<T> load_words(device T* from, int index) {
  return *reinterpret_cast<device Words<T>*>(from + index);
}

INLINE Pack unpack(Words<loss_float32> words) {
  RETURN_EACH(Pack, float_of_bits(words.at[i]))
}

INLINE Pack unpack(Words<loss_bfloat16> words) {
  RETURN_EACH(
      Pack,
      float_of_bits(
          i % 2 ? words.at[i / 2] & 0xffff0000u : words.at[i / 2] << 16))
}

INLINE Pack unpack(Words<loss_float16> words) {
  RETURN_EACH(Pack, float_of_float16_bits(words.at[i / 2] >> i % 2 * 16))
}

// For a kernel that is only ever compiled for float32.
template <typename T>
INLINE device float* floats(device T* pointer) {
  return reinterpret_cast<device float*>(pointer);
}

template <typename T>
INLINE Pack load(device T* from, int index) {
  return unpack(load_words(from, index));
}

template <typename T>
INLINE float load_one(device T* from, int index) {
  return static_cast<float>(from[index]);
}

template <typename T>
INLINE void store(device T* to, int index, Pack values) {
  Block<T> block;
  EACH(block.at[i] = static_cast<T>(values.at[i]));
  *reinterpret_cast<device Block<T>*>(to + index) = block;
}

template <typename T>
INLINE void store_one(device T* to, int index, float value) {
  to[index] = static_cast<T>(value);
}

// These two move elements `first` up to `end` of a pack. Their loops cover all
// of it, so that they unroll and the pack stays in registers.
template <typename T>
INLINE Pack
load_range(device T* from, int index, int first, int end, float padding) {
  RETURN_EACH(
      Pack,
      first <= i && i < end ? static_cast<float>(from[index + i]) : padding)
}

template <typename T>
INLINE void
store_range(device T* to, int index, int first, int end, Pack values) {
  EACH({
    if (first <= i && i < end) {
      to[index + i] = static_cast<T>(values.at[i]);
    }
  });
}
