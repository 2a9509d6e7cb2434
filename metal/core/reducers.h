// A reducer accumulates something during a pass, each lane for itself.
// `Row::reduce` then calls `join`, which combines the lanes of a team, and for
// a split row `join_parts`, which combines the teams.

// A compensated sum: it tracks what rounding drops, so its error does not grow
// with the length of the row.
struct Sum {
  using Result = float;

  Lanes rounded = splat(0.0f);
  Lanes dropped = splat(0.0f);

  INLINE void add(Pack x) thread {
    const Lanes term = lane_sum(x);
    const Lanes next = rounded + term;
    dropped = dropped + (term - (next - rounded));
    rounded = next;
  }

  // Replaces the sum by (sum + extra) * factor.
  INLINE void rescale(Lanes extra, Lanes factor) thread {
    rounded = weigh(factor, rounded + extra);
    dropped = dropped * factor;
  }

  INLINE Lanes value() const thread {
    return where(abs(rounded) < kInfinity, rounded + dropped, rounded);
  }

  INLINE float join(thread Team& team) const thread {
    return team.sum(value());
  }

  template <typename Parts>
  INLINE float join_parts(thread Parts& parts, float own) const thread {
    const int64_t sums = parts.save(own);
    Sum all;
    for (Cursor cursor = parts.pass(); cursor.more(); cursor.next()) {
      all.add(parts.read(sums, cursor, 0.0f));
    }
    return all.join(parts.team);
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
      EACH(i) {
        const LaneMask ahead = top < x.at[i];
        top = where(ahead, x.at[i], top);
        first = where(ahead, indices.at[i], first);
      }
    }
  }

  INLINE MaxAndIndex join(thread Team& team) const thread {
    const float best = team.max(top);
    return MaxAndIndex{
        best, -team.max(where(top == best, -first, splat(-kInfinity)))};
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
    return all.join(parts.team);
  }
};
