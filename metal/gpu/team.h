enum { kSimdSize = 32 };

// Some neighbouring lanes of a simdgroup, a power of two.
struct SimdLanes {
  int count;

  INLINE float max(float value) const thread {
    for (int distance = count / 2; distance > 0; distance /= 2) {
      value = losses::max(value, shuffle_xor(value, distance));
    }
    return value;
  }

  INLINE float sum(float value) const thread {
    for (int distance = count / 2; distance > 0; distance /= 2) {
      value += shuffle_xor(value, distance);
    }
    return value;
  }
};

// The threads that share a row: a power of two within one simdgroup, or a whole
// threadgroup. They reduce in a fixed order, and all of them get the result.
struct Team {
  int rank;
  int size;
  threadgroup float* scratch;
  int round;

  // Lets every thread read what the others have written to device memory. It is
  // for a team that is a whole threadgroup.
  INLINE void sync() const thread {
    device_barrier();
  }

  // Gives every thread a reducer's result. It takes at most one barrier.
  template <typename Reducer>
  INLINE typename Reducer::Result join(Reducer reducer) thread {
    using Result = typename Reducer::Result;
    static_assert(2 * kSimdSize * sizeof(Result) <= 4 * kScratchFloats, "");
    if (size <= kSimdSize) {
      return reducer.join(SimdLanes{size});
    }
    // Rounds alternate between two halves of the scratch. The next round's
    // barrier then lies between reading a half and writing it again.
    threadgroup Result* results = reinterpret_cast<threadgroup Result*>(
        scratch + round * (kScratchFloats / 2));
    round = 1 - round;
    const int lane = rank % kSimdSize;
    const Result own = reducer.join(SimdLanes{kSimdSize});
    if (lane == 0) {
      results[rank / kSimdSize] = own;
    }
    barrier();
    const bool exists = lane < size / kSimdSize;
    reducer.take(results[exists ? lane : 0], exists);
    return reducer.join(SimdLanes{kSimdSize});
  }
};
