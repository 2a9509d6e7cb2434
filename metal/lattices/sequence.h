// What the lattices are written with. A lattice sums over all alignments of a
// sequence, a step at a time. Its team's lanes hold the states of one step.

// The log of a probability of 0. Unlike -inf, it can be subtracted.
static constant constexpr float kNever = -1e30f;

// Logarithms, each as a whole number and a small rest. One float would lose a
// digit for every tenfold in the length of the sequence.
struct Logs {
  Pack whole;
  Pack rest;
};

// Multiplies the probabilities by those with these logarithms.
INLINE Logs times(Logs x, Pack logs) {
  const Pack sum = x.rest + logs;
  const Pack carried = (sum + 12582912.0f) - 12582912.0f; // Rounds it.
  return Logs{x.whole + carried, sum - carried};
}

INLINE Logs where(Mask is_first, Logs a, Logs b) {
  return Logs{
      where(is_first, a.whole, b.whole), where(is_first, a.rest, b.rest)};
}

// Adds the probabilities. With a `share` of 0, it takes the larger instead.
INLINE Logs sum_of(Logs a, Logs b, float share = 1.0f) {
  const Pack lead = (a.whole - b.whole) + (a.rest - b.rest);
  const Pack ratio = where(40.0f < abs(lead), 0.0f, exp2(abs(lead) * -kLog2E));
  const Logs larger = where(lead < 0.0f, b, a);
  return Logs{
      larger.whole,
      larger.rest + log_of_near_ratio(ratio, ratio + 2.0f) * share};
}

INLINE Logs never() {
  return Logs{filled(kNever), filled(0.0f)};
}

// One such logarithm.
struct Log {
  float whole;
  float rest;

  INLINE bool is_never() const thread {
    return whole < 0.5f * kNever && rest == rest;
  }

  // Returns the share of this sum over all paths that goes from `a` on to `b`.
  INLINE Pack share_of(Logs a, Logs b) const thread {
    const Pack logs =
        ((a.whole + b.whole) - whole) + ((a.rest + b.rest) - rest);
    return exp2(where(0.0f < logs, 0.0f, logs) * kLog2E);
  }
};

INLINE bool is_likelier(Log a, Log b) {
  return (a.whole - b.whole) + (a.rest - b.rest) > 0.0f;
}

INLINE float at_least_never(float score) {
  return score < kNever ? kNever : score;
}

// A team's view of its sequence, which is one row of the launch.
//
// The sequence's list of integers starts with its numbers of frames and of
// labels. Its scratch memory has some planes of states for each step, with a
// margin on both sides. A thread may read what another has written only after
// `sync`, which every thread must call alike.
struct Sequence {
  const constant Params* params;
  Team team;
  const device float* scores;
  device float* gradient; // It may be the memory of `scores`.
  const device int32_t* list;
  device float* scratch;

  INLINE int frames() const thread {
    return clamped(list[0], params->frames);
  }

  INLINE int labels() const thread {
    return clamped(list[1], params->states - 1);
  }

  INLINE int clamped(int number, int most) const thread {
    return number < 0 ? 0 : number > most ? most : number;
  }

  INLINE device float* plane(int step, int number) const thread {
    const int64_t place = int64_t(step) * params->planes + number;
    return scratch + place * params->plane_stride + kPlaneMargin;
  }

  // The last pack may have lanes past the last state.
  INLINE int padded_states() const thread {
    return (labels() / kPackSize + 1) * kPackSize;
  }

  INLINE Cursor states() const thread {
    return Cursor{
        team.rank * kPackSize, team.size * kPackSize, padded_states()};
  }

  INLINE Pack numbers(Cursor cursor) const thread {
    return pack_indices() + float(cursor.start);
  }

  // In these, state u of the pack is state u + shift of the planes.

  INLINE Pack
  read(Cursor cursor, int step, int number, int shift = 0) const thread {
    return cursor.read(plane(step, number) + shift, 0.0f);
  }

  INLINE void write(Cursor cursor, int step, int number, Pack x, int shift = 0)
      const thread {
    cursor.write(plane(step, number) + shift, x);
  }

  // Logs take two planes.
  INLINE Logs
  read_logs(Cursor cursor, int step, int number, int shift = 0) const thread {
    return Logs{
        read(cursor, step, number, shift),
        read(cursor, step, number + 1, shift)};
  }

  INLINE void write_logs(
      Cursor cursor,
      int step,
      int number,
      Logs x,
      int shift = 0) const thread {
    write(cursor, step, number, x.whole, shift);
    write(cursor, step, number + 1, x.rest, shift);
  }

  INLINE Log log_at(int step, int number, int state) const thread {
    return Log{plane(step, number)[state], plane(step, number + 1)[state]};
  }

  // Gives a probability of 1 in this state, and of 0 in the others.
  INLINE Logs only(Cursor cursor, int state) const thread {
    return Logs{where(cursor.is_at(state), 0.0f, filled(kNever)), filled(0.0f)};
  }

  INLINE void sync() const thread {
    team.sync();
  }
};

template <typename Row>
INLINE Sequence sequence_of(thread Row& row) {
  return row.template as<Sequence>();
}

INLINE float loss_of(Log total) {
  return total.is_never() ? kInfinity
                          : at_least_zero(-(total.whole + total.rest));
}
