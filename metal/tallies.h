// A tally gathers something during a sweep, each lane for itself. `Row::total`
// then has it `join` the lanes of a team, and `join_parts` of a cut row.

// A sum that tracks what rounding drops, so its error does not grow with the
// length of the row.
struct Sum {
  using Total = float;

  Lanes rounded = splat(0.0f);
  Lanes dropped = splat(0.0f);

  INLINE void add(Pack x) thread {
    const Lanes term = lane_sum(x);
    const Lanes next = rounded + term;
    dropped = dropped + (term - (next - rounded));
    rounded = next;
  }

  // Becomes (itself + extra) * scale.
  INLINE void rescale(Lanes extra, Lanes scale) thread {
    rounded = weigh(scale, rounded + extra);
    dropped = dropped * scale;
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
    for (Step step = parts.sweep(); step.more(); step.next()) {
      all.add(parts.read(sums, step, 0.0f));
    }
    return all.join(parts.team);
  }
};

struct Leader {
  float value;
  float number;
};

// Finds the first class with the largest value. It needs a row's first sweep,
// the one that always runs forwards.
struct ArgMax {
  using Total = Leader;

  Lanes top = splat(-kInfinity);
  Lanes first = splat(0.0f);

  INLINE void add(Pack x, Pack numbers) thread {
    if (any(top < lane_max(x))) {
      EACH(i) {
        const LaneMask ahead = top < x.at[i];
        top = where(ahead, x.at[i], top);
        first = where(ahead, numbers.at[i], first);
      }
    }
  }

  INLINE Leader join(thread Team& team) const thread {
    const float best = team.max(top);
    return Leader{
        best, -team.max(where(top == best, -first, splat(-kInfinity)))};
  }

  template <typename Parts>
  INLINE Leader join_parts(thread Parts& parts, Leader own) const thread {
    const int64_t values = parts.save(own.value);
    const int64_t numbers = parts.save(own.number);
    ArgMax all;
    for (Step step = parts.sweep(); step.more(); step.next()) {
      all.add(
          parts.read(values, step, -kInfinity),
          parts.read(numbers, step, 0.0f));
    }
    return all.join(parts.team);
  }
};
