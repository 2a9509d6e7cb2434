// The threads that share a row: a power of two within one simdgroup, or a whole
// threadgroup. They reduce in a fixed order, and all of them get the result.
struct Team {
  int rank;
  int size;
  threadgroup float* scratch;
  int round;

  INLINE float max(float value) thread {
    return reduce<true>(value);
  }

  INLINE float sum(float value) thread {
    return reduce<false>(value);
  }

 private:
  enum { kSimdSize = 32 };

  template <bool kMax>
  static INLINE float across_lanes(float value, int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      const float other = shuffle_xor(value, distance);
      value = kMax ? losses::max(value, other) : value + other;
    }
    return value;
  }

  template <bool kMax>
  INLINE float reduce(float value) thread {
    if (size <= kSimdSize) {
      return across_lanes<kMax>(value, size);
    }
    // Rounds alternate between two halves of the scratch. The next round's
    // barrier then lies between reading a half and writing it again.
    threadgroup float* values = scratch + round * kSimdSize;
    round = 1 - round;
    const int lane = rank % kSimdSize;
    value = across_lanes<kMax>(value, kSimdSize);
    if (lane == 0) {
      values[rank / kSimdSize] = value;
    }
    barrier();
    const float neutral = kMax ? -kInfinity : 0.0f;
    const bool present = lane < size / kSimdSize;
    return across_lanes<kMax>(
        present ? float(values[lane]) : neutral, kSimdSize);
  }
};
