// A transducer. Each cell (t, u), after t frames and u labels, has the scores
// of the blank and of the next label, and in a token-and-duration transducer
// one for each duration, in rising order.
//
// A blank of duration d leads to (t + d, u), and a label to (t + d, u + 1).
// Without durations, a blank takes one frame and a label none. An alignment
// ends with a blank into (T, U). A step is an anti-diagonal, t + u.

enum TransducerPlane {
  kPrefixes = 0,
  kSuffixes = 2,
  kScores = 4, // And later their gradients.
};

// Goes through the durations. The option `durations` has a bit for each.
struct Durations {
  int left;
  bool has_scores;
  int frames = -1;
  int plane = kScores + 1;

  INLINE bool next() thread {
    for (++frames; left != 0 && left % 2 == 0; left /= 2) {
      ++frames;
    }
    const bool exists = left != 0;
    left /= 2;
    ++plane;
    return exists;
  }

  INLINE bool has_blank() const thread {
    return frames > 0;
  }

  INLINE bool has_label() const thread {
    return has_scores || frames == 0;
  }
};

struct Transducer {
  Sequence seq;
  int frames;
  int labels;

  INLINE Durations durations() const thread {
    const int bits = int(seq.params->durations);
    return Durations{bits == 0 ? 3 : bits, bits != 0};
  }

  INLINE int last_step() const thread {
    return frames + labels;
  }

  INLINE int64_t cell(int t, int u) const thread {
    return (int64_t(t) * seq.params->states + u) * seq.params->width;
  }

  // The score of the blank's arc (0) or the label's (1), out of a step's
  // states.
  INLINE Pack
  arc(Cursor at, int step, int kind, Durations d, int shift = 0) const thread {
    const Pack own = seq.read(at, step, kScores + kind, shift);
    if (!d.has_scores) {
      return own;
    }
    return own + seq.read(at, step, d.plane, shift);
  }

  INLINE void prepare() const thread {
    const int states = seq.padded_states();
    for (int step = seq.team.rank; step < last_step(); step += seq.team.size) {
      for (int k = 0; k < seq.params->width; ++k) {
        device float* plane = seq.plane(step, kScores + k);
        for (int u = 0; u < states; ++u) {
          const int t = step - u;
          const bool exists = 0 <= t && t < frames && u <= labels - (k == 1);
          plane[u] =
              exists ? at_least_never(seq.scores[cell(t, u) + k]) : kNever;
        }
      }
    }
    for (Cursor at = seq.states(); at.more(); at.next()) {
      seq.write_logs(at, 0, kPrefixes, seq.only(at, 0));
      seq.write_logs(at, last_step(), kSuffixes, seq.only(at, labels));
    }
    seq.sync();
  }

  INLINE Log forward() const thread {
    for (int step = 1; step <= last_step(); ++step) {
      for (Cursor at = seq.states(); at.more(); at.next()) {
        Logs sum = never();
        for (Durations d = durations(); d.next() && d.frames <= step;) {
          const int from = step - d.frames;
          if (d.has_blank()) {
            const Logs before = seq.read_logs(at, from, kPrefixes);
            sum = sum_of(sum, times(before, arc(at, from, 0, d)));
          }
          if (d.has_label() && from > 0 && step < last_step()) {
            const Logs before = seq.read_logs(at, from - 1, kPrefixes, -1);
            const Logs moved = times(before, arc(at, from - 1, 1, d, -1));
            sum = sum_of(sum, where(at.is_at(0), never(), moved));
          }
        }
        seq.write_logs(at, step, kPrefixes, sum);
      }
      seq.sync();
    }
    if (frames == 0) {
      return Log{kNever, 0.0f};
    }
    return seq.log_at(last_step(), kPrefixes, labels);
  }

  // Puts each arc's share of the total in the place of its scores.
  INLINE void backward(Log total) const thread {
    for (int step = last_step() - 1; step >= 0; --step) {
      for (Cursor at = seq.states(); at.more(); at.next()) {
        const Logs before = seq.read_logs(at, step, kPrefixes);
        const Mask is_past = float(labels - 1) < seq.numbers(at);
        Logs sum = never();
        Pack of_blanks = filled(0.0f);
        Pack of_labels = filled(0.0f);
        for (Durations d = durations(); d.next();) {
          const int to = step + d.frames;
          Pack of_blank = filled(0.0f);
          Pack of_label = filled(0.0f);
          if (d.has_blank() && to <= last_step()) {
            const Logs after =
                times(seq.read_logs(at, to, kSuffixes), arc(at, step, 0, d));
            sum = sum_of(sum, after);
            of_blank = total.share_of(before, after);
          }
          if (d.has_label() && to + 1 < last_step()) {
            const Logs next = seq.read_logs(at, to + 1, kSuffixes, 1);
            const Logs after =
                times(where(is_past, never(), next), arc(at, step, 1, d));
            sum = sum_of(sum, after);
            of_label = total.share_of(before, after);
          }
          if (d.has_scores) {
            seq.write(at, step, d.plane, of_blank + of_label);
          }
          of_blanks = of_blanks + of_blank;
          of_labels = of_labels + of_label;
        }
        seq.write_logs(at, step, kSuffixes, sum);
        seq.write(at, step, kScores, of_blanks);
        seq.write(at, step, kScores + 1, of_labels);
      }
      seq.sync();
    }
  }

  INLINE void write_gradient(int used_frames, float factor) const thread {
    for (int t = seq.team.rank; t < seq.params->frames; t += seq.team.size) {
      for (int u = 0; u < seq.params->states; ++u) {
        for (int k = 0; k < seq.params->width; ++k) {
          const bool exists = t < used_frames && u <= labels;
          seq.gradient[cell(t, u) + k] =
              exists ? factor * seq.plane(t + u, kScores + k)[u] : 0.0f;
        }
      }
    }
  }
};

template <typename Row>
INLINE void transducer(thread Row& row) {
  if (!row.exists()) {
    return;
  }
  const Sequence seq = sequence_of(row);
  const Transducer lattice{seq, seq.frames(), seq.labels()};
  lattice.prepare();
  const Log total = lattice.forward();
  row.set_result(loss_of(total));
  if (!row.wants_grad()) {
    return;
  }
  if (!total.is_never()) {
    lattice.backward(total);
  }
  lattice.write_gradient(
      total.is_never() ? 0 : lattice.frames, -row.cotangent());
}
