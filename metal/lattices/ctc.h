// Connectionist temporal classification. The scores are K log-probabilities for
// each frame. After its two lengths, a sequence's list says which of the K is
// the blank's, and then which is each label's.
//
// State u has two halves: `blank` emits a blank after u labels, and `label`
// emits the label that follows those. With the option `best_path`, the
// likeliest alignment takes the place of the sum, and its gradient marks that
// alignment.

enum CtcPlane {
  kEmissions, // Of each label. The margin before it holds the blank's.
  kBlank = 1,
  kLabel = 3,
  // In the step after the last: whether a label needs no blank before it.
  kMaySkip = kEmissions,
};

struct Ctc {
  Sequence seq;
  int frames;
  int labels;
  float share; // For `sum_of`.

  // `label` is -1 for the blank.
  INLINE int column(int label) const thread {
    return seq.clamped(seq.list[3 + label], seq.params->width - 1);
  }

  INLINE void prepare() const thread {
    const int states = seq.padded_states();
    for (int t = seq.team.rank; t <= frames; t += seq.team.size) {
      const device float* scores = seq.scores + int64_t(t) * seq.params->width;
      device float* plane = seq.plane(t, kEmissions);
      for (int u = -1; u < labels && t < frames; ++u) {
        plane[u] = at_least_never(scores[column(u)]);
      }
      for (int u = 0; u < labels && t == frames; ++u) {
        plane[u] = u > 0 && column(u) != column(u - 1) ? 1.0f : 0.0f;
      }
      for (int u = labels; u < states; ++u) {
        plane[u] = kNever;
      }
    }
    for (Cursor at = seq.states(); at.more(); at.next()) {
      seq.write_logs(at, 0, kBlank, seq.only(at, 0));
      seq.write_logs(at, 0, kLabel, never());
    }
    seq.sync();
  }

  // Step t + 1 holds the probabilities of the prefixes that end with frame t. A
  // last step without emissions joins the two ways to end.
  INLINE Log forward() const thread {
    for (int t = 0; t <= frames; ++t) {
      const Pack of_blank =
          filled(t < frames ? seq.plane(t, kEmissions)[-1] : 0.0f);
      for (Cursor at = seq.states(); at.more(); at.next()) {
        const Logs blank = seq.read_logs(at, t, kBlank);
        const Logs last = seq.read_logs(at, t, kLabel, -1);
        const Logs both =
            sum_of(blank, where(at.is_at(0), never(), last), share);
        seq.write_logs(at, t + 1, kBlank, times(both, of_blank));
        const Logs entering =
            where(0.0f < seq.read(at, frames, kMaySkip), both, blank);
        const Logs label =
            sum_of(seq.read_logs(at, t, kLabel), entering, share);
        seq.write_logs(
            at, t + 1, kLabel, times(label, seq.read(at, t, kEmissions)));
      }
      seq.sync();
    }
    return seq.log_at(frames + 1, kBlank, labels);
  }

  // Puts each state's share of the total in the place of its prefixes. Two
  // spare steps take turns to hold the suffixes that start with a frame.
  INLINE void backward(Log total) thread {
    const int spare = frames + 2;
    for (Cursor at = seq.states(); at.more(); at.next()) {
      seq.write_logs(at, spare + frames % 2, kBlank, seq.only(at, labels));
      seq.write_logs(at, spare + frames % 2, kLabel, never(), -1);
    }
    seq.sync();
    for (int t = frames - 1; t >= 0; --t) {
      const int own = spare + t % 2;
      const int next = spare + (t + 1) % 2;
      const Pack of_blank = filled(seq.plane(t, kEmissions)[-1]);
      Sum blanks;
      // Lane u finds the suffixes of `blank` u, and of `label` u - 1.
      for (Cursor at = seq.states(); at.more(); at.next()) {
        const Mask is_past = float(labels - 1) < seq.numbers(at);
        const Logs blank = seq.read_logs(at, next, kBlank);
        const Logs both = sum_of(
            blank, where(is_past, never(), seq.read_logs(at, next, kLabel)));
        const Logs leaving =
            where(0.0f < seq.read(at, frames, kMaySkip), both, blank);
        const Logs last = sum_of(seq.read_logs(at, next, kLabel, -1), leaving);
        seq.write_logs(at, own, kBlank, times(both, of_blank));
        seq.write_logs(
            at, own, kLabel, times(last, seq.read(at, t, kEmissions, -1)), -1);
        blanks.add(total.share_of(seq.read_logs(at, t + 1, kBlank), both));
        const Logs prefixes = seq.read_logs(at, t + 1, kLabel, -1);
        seq.write(at, t + 1, kLabel, total.share_of(prefixes, last), -1);
      }
      const float of_all_blanks = seq.team.join(blanks);
      seq.sync();
      if (seq.team.rank == 0) {
        seq.plane(t + 1, kLabel)[-1] = of_all_blanks;
      }
    }
    seq.sync();
  }

  // Marks the likeliest alignment as `backward` would. Of equally likely ways
  // into a state, it takes the shortest. This is one thread's work.
  INLINE void trace_back() const thread {
    int u = labels;
    bool is_blank = u == 0 ||
        is_likelier(seq.log_at(frames, kBlank, u),
                    seq.log_at(frames, kLabel, u - 1));
    u -= is_blank ? 0 : 1;
    for (int t = frames - 1; t >= 0; --t) {
      device float* shares = seq.plane(t + 1, kLabel);
      for (int i = -1; i < labels; ++i) {
        shares[i] = i == (is_blank ? -1 : u) ? 1.0f : 0.0f;
      }
      const bool may_leave =
          u > 0 && (is_blank || seq.plane(frames, kMaySkip)[u] > 0.0f);
      is_blank = is_blank ||
          is_likelier(seq.log_at(t, kBlank, u), seq.log_at(t, kLabel, u));
      const Log best = seq.log_at(t, is_blank ? kBlank : kLabel, u);
      if (may_leave && is_likelier(seq.log_at(t, kLabel, u - 1), best)) {
        is_blank = false;
        --u;
      }
    }
  }

  // A frame is one thread's, so that labels of one class add up in order.
  INLINE void write_gradient(int used_frames, float factor) const thread {
    const int width = seq.params->width;
    for (int t = seq.team.rank; t < seq.params->frames; t += seq.team.size) {
      device float* gradient = seq.gradient + int64_t(t) * width;
      for (int k = 0; k < width; ++k) {
        gradient[k] = 0.0f;
      }
      for (int u = -1; u < labels && t < used_frames; ++u) {
        gradient[column(u)] += factor * seq.plane(t + 1, kLabel)[u];
      }
    }
  }
};

template <typename Row>
INLINE void ctc(thread Row& row) {
  if (!row.exists()) {
    return;
  }
  const Sequence seq = sequence_of(row);
  const bool is_best = row.params->best_path != 0.0f;
  Ctc lattice{seq, seq.frames(), seq.labels(), is_best ? 0.0f : 1.0f};
  lattice.prepare();
  const Log total = lattice.forward();
  row.set_result(loss_of(total));
  if (!row.wants_grad()) {
    return;
  }
  if (!total.is_never() && is_best) {
    if (seq.team.rank == 0) {
      lattice.trace_back();
    }
    seq.sync();
  } else if (!total.is_never()) {
    lattice.backward(total);
  }
  lattice.write_gradient(
      total.is_never() ? 0 : lattice.frames, -row.cotangent());
}
