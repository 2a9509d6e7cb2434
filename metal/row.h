// The row walk: a team's view of its row, or of its part of a long one.
//
// A loss sweeps the row up to kMaxSweeps times and takes totals in between.
// Two rules let that same code run on every back end and launch shape:
//
// - Every thread makes the same calls to `sweep` and `total`. A row that needs
//   no work passes `false` to `sweep`; it does not branch around it.
// - A gradient may share its operand's memory, so it is written in the last
//   sweep that reads the operand. A thread writes only what it alone reads.

enum Operand { kOfInputs, kOfTargets };

// A row's class label. A negative one is ignored.
struct Label {
  bool counted;
  bool is_past_the_end;
  int position; // In this part; outside every step if it is not in it.
  float weight; // Of its class. NaN past the last class.
  Sum picked = Sum{};

  // The label's logit is picked up in passing. Reading it directly would race
  // with the thread that overwrites it with its gradient.
  INLINE void pick(Step step, Pack x) thread {
    if (step.holds(position)) {
      picked.add(where(step.slot_of(position), x, 0.0f));
    }
  }

  // `x`, but `value` at the label.
  INLINE Pack put(Step step, Pack x, float value) const thread {
    if (step.holds(position)) {
      x = where(step.slot_of(position), value, x);
    }
    return x;
  }
};

// The totals of a cut row's parts. Such a row runs the whole loss once per
// stage. Stage n does sweep n and saves each part's totals; later stages skip
// that sweep and join the saved ones.
struct Parts {
  Team team;
  device float* partials;
  int64_t next; // Where the next total's values lie.
  int count;
  int own;
  bool saves;
  bool are_saved;

  // Returns where all the parts' values of this total lie.
  INLINE int64_t save(float value) thread {
    if (saves) {
      partials[next + own] = value;
    }
    next += count;
    return next - count;
  }

  INLINE Step sweep() const thread {
    return Step{
        team.rank * kPackSize, team.size * kPackSize, are_saved ? count : 0};
  }

  INLINE Pack read(int64_t saved, Step step, float padding) const thread {
    return step.read(partials, saved, false, padding);
  }
};

// LOSS_LEAN leaves out the code for caps and stages, which holds registers even
// when it does not run.
template <typename Buffers>
class Row {
 public:
  const constant Params* params;

  INLINE Row(const constant Params* p, Buffers b, Team t, int64_t number) thread
      : params(p),
        buffers(b),
        team(t) {
    index = p->parts > 1 ? number / p->parts : number;
    part = int(number - index * p->parts);
    first_class = int64_t(part) * p->part_length;
    origin = index * p->classes + first_class;
    const int64_t left = exists() ? p->classes - first_class : 0;
    length = left < p->part_length ? int(left) : p->part_length;
    next_partial = index * kMaxPartials * p->parts;
  }

  // Says whether the row counts. If not, this writes zeros for its gradients
  // and leaves its sweeps empty. A loss that takes a mask calls it first.
  INLINE bool apply_mask() thread {
    if (!params->has_mask || !exists() || buffers.weights[index] != 0.0f) {
      return true;
    }
    for (Step step = sweep(); step.more(); step.next()) {
      if (params->inputs_grad) {
        set_inputs_grad(step, filled(0.0f));
      }
      if (params->targets_grad) {
        set_targets_grad(step, filled(0.0f));
      }
    }
    last_sweep = -1; // As in the rows that count.
    length = 0;
    return false;
  }

  INLINE Step sweep(bool needed = true) thread {
    ++last_sweep;
    const bool due = !has_stages() || last_sweep == params->stage;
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

  template <typename Tally>
  INLINE typename Tally::Total total(Tally tally) thread {
    const typename Tally::Total own = tally.join(team);
    if (!has_stages()) {
      return own;
    }
    Parts parts{
        team,
        buffers.partials,
        next_partial,
        params->parts,
        part,
        speaks() && last_sweep == params->stage,
        exists() && last_sweep < params->stage};
    const typename Tally::Total whole = tally.join_parts(parts, own);
    team = parts.team;
    next_partial = parts.next;
    return whole;
  }

  // A softmax: make its tally, add the first sweep's logits, then ask for it.
  // The CPU has a Row of its own for this, with other types.

  using Found = Softmax;

  INLINE SoftmaxSum<false> exps_of(Operand operand) const thread {
    return SoftmaxSum<false>{scaling_of(operand)};
  }

  INLINE SoftmaxSum<true> exps_and_moment_of(Operand operand) const thread {
    return SoftmaxSum<true>{scaling_of(operand)};
  }

  template <bool kWithMoment>
  INLINE Softmax
  softmax(SoftmaxSum<kWithMoment> exps, bool is_slice = false) thread {
    Softmax found = total(exps);
    if (!is_slice) { // A row with no finite peak has no softmax.
      found.rest += found.peak - found.peak;
    }
    return found;
  }

  // The operands.

  INLINE Pack inputs(Step step, float padding = -kInfinity) thread {
    if (kKeepsRows && step.start < params->kept_classes &&
        step.moves_whole(params->aligned)) {
      keeping_sweep = keeping_sweep < 0 ? last_sweep : keeping_sweep;
      const Pack kept = load_kept(
          buffers,
          origin + step.start,
          step.start / kPackSize,
          keeping_sweep == last_sweep);
      return for_cap(step, kept, params->inputs_cap_infinity);
    }
    const Pack x = step.read(buffers.inputs, origin, params->aligned, padding);
    return for_cap(step, x, params->inputs_cap_infinity);
  }

  INLINE Pack targets(Step step, float padding = -kInfinity) const thread {
    const Pack x = step.read(buffers.targets, origin, params->aligned, padding);
    return for_cap(step, x, params->targets_cap_infinity);
  }

  INLINE Scaling scaling_of(Operand operand) const thread {
    const bool of_inputs = operand == kOfInputs;
    const float squeeze =
        of_inputs ? params->inputs_squeeze : params->targets_squeeze;
    return Scaling{
        of_inputs ? params->inputs_gain : params->targets_gain,
        LOSS_LEAN ? 0.0f : squeeze};
  }

  INLINE Label label() const thread {
    const int64_t number = exists() ? load_label(buffers.targets, index) : -1;
    const bool here = first_class <= number && number < first_class + length;
    float weight = 1.0f;
    if (number >= params->classes) {
      weight = kNaN;
    } else if (number >= 0 && params->has_class_weights) {
      weight = buffers.weights[number];
    }
    return Label{
        number >= 0,
        number >= params->classes,
        here ? int(number - first_class) : -kPackSize,
        weight};
  }

  // 0 outside the row.
  INLINE Pack class_weights(Step step) const thread {
    const bool in_step = (origin - first_class) % kPackSize == 0;
    return step.read(
        buffers.weights, first_class, params->aligned && in_step, 0.0f);
  }

  INLINE Pack class_numbers(Step step) const thread {
    return slot_numbers() + float(int(first_class) + step.start);
  }

  // The results. A row may have several, in `columns`.

  INLINE void set_loss(float loss, int column = 0, int columns = 1)
      const thread {
    if (speaks() && part == 0 && params->stage == params->stages - 1) {
      buffers.loss[index * columns + column] = loss;
    }
  }

  INLINE float cotangent(int column = 0, int columns = 1) const thread {
    return exists() && wants_grad()
        ? buffers.cotangent[index * columns + column]
        : 0.0f;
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

  // An element-wise loss has a term and a cotangent for every class.

  INLINE void set_terms(Step step, Pack values) const thread {
    step.write(buffers.loss, origin, params->aligned, values);
  }

  INLINE Pack cotangents(Step step) const thread {
    return step.read(buffers.cotangent, origin, params->aligned, 0.0f);
  }

 private:
  Buffers buffers;
  Team team;
  int64_t index;
  int64_t first_class;
  int64_t origin;
  int64_t next_partial;
  int part;
  int length;
  int last_sweep = -1;
  int keeping_sweep = -1; // The first to read the inputs.

  // A cap lets -inf through, as padding needs. So where it should bound a
  // logit of -inf too, that logit becomes the lowest finite one.
  INLINE Pack for_cap(Step step, Pack x, bool caps_infinity) const thread {
    if (!LOSS_LEAN && caps_infinity) {
      x = where(step.inside(x) == -kInfinity, lowest(), x);
    }
    return x;
  }

  INLINE bool has_stages() const thread {
    return !LOSS_LEAN && params->stages > 1;
  }

  // The grid's last teams may lie past the last row.
  INLINE bool exists() const thread {
    return index < params->rows;
  }

  INLINE bool speaks() const thread {
    return exists() && team.rank == 0;
  }
};
