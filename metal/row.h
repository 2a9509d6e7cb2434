// The row walk: a team's view of its row, or of its part of a long one.
//
// A loss sweeps the row up to kMaxSweeps times and takes totals in between.
// Two rules let that same code run on every back end and launch shape:
//
// - Every thread makes the same calls to `sweep` and `total`. A row that needs
//   no work passes `false` to `sweep`; it does not branch around it.
// - A gradient may share its operand's memory, so it is written in the last
//   sweep that reads the operand. A thread writes only what it alone reads.

// One thread's position in a sweep.
struct Step {
  int start; // Of the pack, in the part. Negative at an unaligned head.
  int stride;
  int length; // Of the part.

  INLINE bool more() const thread {
    return -kPackSize < start && start < length;
  }

  INLINE void next() thread {
    start += stride;
  }

  INLINE bool holds(int position) const thread {
    return start <= position && position < start + kPackSize;
  }

  INLINE Mask slot_of(int position) const thread {
    return slot_numbers() == float(position - start);
  }

  // `origin` is the index of the part's first element. Slots outside the part
  // read as `padding` and are not written.
  template <typename Pointer>
  INLINE Pack
  read(Pointer from, int64_t origin, bool aligned, float padding) const thread {
    return moves_whole(aligned)
        ? load(from, origin + start)
        : load_slots(from, origin + start, first_slot(), end_slot(), padding);
  }

  template <typename Pointer>
  INLINE void write(Pointer to, int64_t origin, bool aligned, Pack values)
      const thread {
    if (moves_whole(aligned)) {
      store(to, origin + start, values);
    } else {
      store_slots(to, origin + start, first_slot(), end_slot(), values);
    }
  }

 private:
  INLINE bool moves_whole(bool aligned) const thread {
    return (aligned || !kAlignsPacks) && 0 <= start &&
        start + kPackSize <= length;
  }

  INLINE int first_slot() const thread {
    return start < 0 ? -start : 0;
  }

  INLINE int end_slot() const thread {
    return length - start < kPackSize ? length - start : int(kPackSize);
  }
};

// A cut row runs the whole loss once per stage. Stage n does sweep n and saves
// each part's totals; later stages skip that sweep and add the saved ones up.
template <typename Buffers>
class Row {
 public:
  const constant Params* params;

  INLINE Row(const constant Params* p, Buffers b, Team t, int64_t number) thread
      : params(p),
        buffers(b),
        team(t) {
    index = is_cut() ? number / p->parts : number;
    part = int(number - index * p->parts);
    first_class = int64_t(part) * p->part_length;
    origin = index * p->classes + first_class;
    const int64_t left = exists() ? p->classes - first_class : 0;
    length = left < p->part_length ? int(left) : p->part_length;
  }

  INLINE Step sweep(bool needed = true) thread {
    ++last_sweep;
    const bool due = !is_cut() || last_sweep == params->stage;
    if (!needed || !due || length == 0) {
      return Step{0, 0, 0};
    }
    const int stride = team.size * kPackSize;
    const int head = kAlignsPacks ? int(origin % kPackSize) : 0;
    const int start = team.rank * kPackSize - head;
    if (kSweepsBack && last_sweep % 2 == 1 && start < length) {
      // The end of the row is the likeliest to be in cache still.
      const int last = start + (length - 1 - start) / stride * stride;
      return Step{last, -stride, length};
    }
    return Step{start, stride, length};
  }

  INLINE float total(Sum sum) thread {
    const float own = team.sum(sum.value());
    if (!is_cut()) {
      return own;
    }
    const int64_t saved = save(own);
    Sum all;
    for (Step step = saved_parts(); step.more(); step.next()) {
      all.add(step.read(buffers.partials, saved, false, 0.0f));
    }
    return team.sum(all.value());
  }

  INLINE Softmax total(SoftmaxSum sum) thread {
    Softmax softmax = sum.join(team);
    if (is_cut()) {
      softmax = join_parts(softmax);
    }
    // A row with no finite peak has no softmax.
    softmax.rest += softmax.peak - softmax.peak;
    return softmax;
  }

  INLINE int64_t label() const thread {
    return exists() ? load_label(buffers.targets, index) : -1;
  }

  // Where a class lies in this part; outside every step if it is not in it.
  INLINE int position_of(int64_t label) const thread {
    const bool here = first_class <= label && label < first_class + length;
    return here ? int(label - first_class) : -kPackSize;
  }

  INLINE Pack inputs(Step step, float padding) const thread {
    return step.read(buffers.inputs, origin, params->aligned, padding);
  }

  INLINE Pack targets(Step step, float padding) const thread {
    return step.read(buffers.targets, origin, params->aligned, padding);
  }

  INLINE float cotangent() const thread {
    return exists() && wants_grad() ? buffers.cotangent[index] : 0.0f;
  }

  INLINE bool wants_grad() const thread {
    return params->inputs_grad || params->targets_grad;
  }

  INLINE void set_inputs_grad(Step step, Pack values) const thread {
    step.write(buffers.inputs_grad, origin, params->aligned, values);
  }

  INLINE void set_targets_grad(Step step, Pack values) const thread {
    step.write(buffers.targets_grad, origin, params->aligned, values);
  }

  INLINE void set_loss(float loss) const thread {
    if (speaks() && part == 0 && params->stage == params->stages - 1) {
      buffers.loss[index] = loss;
    }
  }

  // An element-wise loss has a term and a cotangent for every class.
  INLINE Pack cotangents(Step step) const thread {
    return step.read(buffers.cotangent, origin, params->aligned, 0.0f);
  }

  INLINE void set_terms(Step step, Pack values) const thread {
    step.write(buffers.loss, origin, params->aligned, values);
  }

 private:
  Buffers buffers;
  Team team;
  int64_t index;
  int64_t first_class;
  int64_t origin;
  int part;
  int length;
  int last_sweep = -1;
  int partials_used = 0;

  INLINE bool is_cut() const thread {
    return params->parts > 1;
  }

  // The grid's last teams may lie past the last row.
  INLINE bool exists() const thread {
    return index < params->rows;
  }

  INLINE bool speaks() const thread {
    return exists() && team.rank == 0;
  }

  // Returns where all the parts' values of this total lie.
  INLINE int64_t save(float own) thread {
    const int64_t all =
        (index * kMaxPartials + partials_used++) * params->parts;
    if (speaks() && last_sweep == params->stage) {
      buffers.partials[all + part] = own;
    }
    return all;
  }

  // Empty until the stage that saves them is over.
  INLINE Step saved_parts() const thread {
    const bool ready = exists() && last_sweep < params->stage;
    return Step{
        team.rank * kPackSize,
        team.size * kPackSize,
        ready ? params->parts : 0};
  }

  INLINE Softmax join_parts(Softmax own) thread {
    const int64_t peaks = save(own.peak);
    const int64_t rests = save(own.rest);
    SoftmaxSum of_peaks;
    for (Step step = saved_parts(); step.more(); step.next()) {
      of_peaks.add(step.read(buffers.partials, peaks, false, -kInfinity));
    }
    const Softmax whole = of_peaks.join(team);
    Sum rest;
    for (Step step = saved_parts(); step.more(); step.next()) {
      const Pack peak = step.read(buffers.partials, peaks, false, -kInfinity);
      const Pack scale = exp(peak - whole.peak);
      rest.add(scale * step.read(buffers.partials, rests, false, 0.0f));
    }
    return Softmax{whole.peak, whole.rest + team.sum(rest.value())};
  }
};
