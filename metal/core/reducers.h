// A reducer accumulates something during a pass, each lane for itself.
// `Row::reduce` then combines the lanes, with three of its methods:
//
// - `join` combines the lanes of a simdgroup, or of a vector register.
// - `take` replaces a lane's state by the result of one simdgroup, or by none.
//   A second `join` then combines the simdgroups.
// - `join_parts` combines the teams of a split row.

// A compensated sum: it tracks what rounding drops, so its error does not grow
// with the length of the row.
struct Sum {
  using Result = float;

  Lanes rounded = splat(0.0f);
  Lanes dropped = splat(0.0f);

  INLINE void add(Lanes term) thread {
    const Lanes next = rounded + term;
    dropped = dropped + (term - (next - rounded));
    rounded = next;
  }

  INLINE void add(Pack x) thread {
    add(lane_sum(x));
  }

  INLINE void rescale(Lanes factor) thread {
    rounded = rounded * factor;
    dropped = dropped * factor;
  }

  INLINE Lanes value() const thread {
    return where(abs(rounded) < kInfinity, rounded + dropped, rounded);
  }

  INLINE float join(SimdLanes lanes) const thread {
    return lanes.sum(value());
  }

  INLINE void take(float result, bool exists) thread {
    rounded = splat(exists ? result : 0.0f);
    dropped = splat(0.0f);
  }

  template <typename Parts>
  INLINE float join_parts(thread Parts& parts, float own) const thread {
    const int64_t sums = parts.save(own);
    Sum all;
    for (Cursor cursor = parts.pass(); cursor.more(); cursor.next()) {
      all.add(parts.read(sums, cursor, 0.0f));
    }
    return parts.team.join(all);
  }
};

struct MaxAndIndex {
  float value;
  float index;
};

// Finds the first class with the largest value. Use it in a row's first pass,
// the one that always runs forwards.
struct ArgMax {
  using Result = MaxAndIndex;

  Lanes top = splat(-kInfinity);
  Lanes first = splat(0.0f);

  INLINE void add(Pack x, Pack indices) thread {
    if (any(top < lane_max(x))) {
      EACH({
        const LaneMask ahead = top < x.at[i];
        top = where(ahead, x.at[i], top);
        first = where(ahead, indices.at[i], first);
      });
    }
  }

  INLINE MaxAndIndex join(SimdLanes lanes) const thread {
    const float best = lanes.max(top);
    return MaxAndIndex{
        best, -lanes.max(where(top == best, -first, splat(-kInfinity)))};
  }

  INLINE void take(MaxAndIndex result, bool exists) thread {
    top = splat(exists ? result.value : -kInfinity);
    first = splat(exists ? result.index : 0.0f);
  }

  template <typename Parts>
  INLINE MaxAndIndex
  join_parts(thread Parts& parts, MaxAndIndex own) const thread {
    const int64_t values = parts.save(own.value);
    const int64_t indices = parts.save(own.index);
    ArgMax all;
    for (Cursor cursor = parts.pass(); cursor.more(); cursor.next()) {
      all.add(
          parts.read(values, cursor, -kInfinity),
          parts.read(indices, cursor, 0.0f));
    }
    return parts.team.join(all);
  }
};
