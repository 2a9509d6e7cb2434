// A team's view of its row, or of its part of a split row. A kernel reaches
// its operands, options and results only through this class.
//
// A kernel makes up to kMaxPasses passes over the row, and reduces in between.
// Two rules let the same code run on every back end and launch shape:
//
// - Every thread makes the same calls to `pass` and `reduce`. A row that needs
//   no work gives `false` to `pass`; it does not branch around the call.
// - A gradient may share its operand's memory, so it is written in the last
//   pass that reads the operand. A thread writes only what it alone reads.
//
// LOSS_FAST_PATH leaves out the code for softcaps and split rows, which takes
// registers even when it does not run.
template <typename Buffers>
class Row {
 public:
  const constant Params* params;

  // `number` counts the parts of all rows.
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

  // Passes and reductions.

  // Starts the next pass, which is empty unless it is `needed`.
  INLINE Cursor pass(bool needed = true) thread {
    ++last_pass;
    if (!needed || !is_due()) {
      return Cursor{0, 0, 0};
    }
    const int stride = team.size * kPackSize;
    const int head = kAlignsPacks ? int(origin % kPackSize) : 0;
    const int start = team.rank * kPackSize - head;
    if (kReversesSecondPass && last_pass % 2 == 1 && start < length) {
      // The end of the row is the likeliest to be in cache still.
      const int last = start + (length - 1 - start) / stride * stride;
      return Cursor{last, -stride, length};
    }
    return Cursor{start, stride, length};
  }

  // Gives every thread the reducer's result for the whole row.
  template <typename Reducer>
  INLINE typename Reducer::Result reduce(Reducer reducer) thread {
    const typename Reducer::Result own = reducer.join(team);
    if (!has_stages()) {
      return own;
    }
    Parts parts{
        team,
        buffers.partials,
        next_partial,
        params->parts,
        part,
        is_leader() && last_pass == params->stage,
        exists() && last_pass < params->stage};
    const typename Reducer::Result whole = reducer.join_parts(parts, own);
    team = parts.team;
    next_partial = parts.next;
    return whole;
  }

  // A softmax: make its reducer, add the logits to that in the first pass, and
  // hand it to `softmax`. The CPU's fast path replaces these, with other types.

  using RowSoftmax = Softmax;

  INLINE SoftmaxReducer<false> softmax_reducer(Buffer operand) const thread {
    return SoftmaxReducer<false>{scaling_of(operand)};
  }

  INLINE SoftmaxReducer<true> weighted_softmax_reducer(
      Buffer operand) const thread {
    return SoftmaxReducer<true>{scaling_of(operand)};
  }

  template <bool kWithWeightedSum>
  INLINE Softmax softmax(SoftmaxReducer<kWithWeightedSum> reducer) thread {
    Softmax found = reduce(reducer);
    // A row with no finite max has no softmax, so its sum becomes NaN.
    found.sum_without_max += found.row_max - found.row_max;
    return found;
  }

  // The same for a subset of the inputs, where the kernel has put -inf in the
  // place of the others. The subset may be empty.

  INLINE SoftmaxReducer<false> subset_reducer() const thread {
    return softmax_reducer(kInputs);
  }

  INLINE Softmax subset_softmax(SoftmaxReducer<false> reducer) thread {
    return reduce(reducer);
  }

  // Operands.

  // Whether the caller gave this optional operand.
  INLINE bool has(Buffer operand) const thread {
    return (params->bound_buffers & (1 << operand)) != 0;
  }

  INLINE Pack inputs(Cursor cursor, float padding = -kInfinity) thread {
    if (kCachesInputs && cursor.start < params->cached_classes &&
        cursor.moves_whole(params->aligned)) {
      caching_pass = caching_pass < 0 ? last_pass : caching_pass;
      const Pack cached = load_cached_inputs(
          buffers,
          origin + cursor.start,
          cursor.start / kPackSize,
          caching_pass == last_pass);
      return for_softcap(cursor, cached, params->inputs_cap_infinity);
    }
    const Pack x =
        cursor.read(buffers.inputs, origin, params->aligned, padding);
    return for_softcap(cursor, x, params->inputs_cap_infinity);
  }

  INLINE Pack targets(Cursor cursor, float padding = -kInfinity) const thread {
    const Pack x =
        cursor.read(buffers.targets, origin, params->aligned, padding);
    return for_softcap(cursor, x, params->targets_cap_infinity);
  }

  // `operand` is kInputs or kTargets.
  INLINE Scaling scaling_of(Buffer operand) const thread {
    const bool of_inputs = operand == kInputs;
    const float tanh_scale =
        of_inputs ? params->inputs_tanh_scale : params->targets_tanh_scale;
    return Scaling{
        of_inputs ? params->inputs_scale : params->targets_scale,
        LOSS_FAST_PATH ? 0.0f : tanh_scale};
  }

  INLINE Label label() const thread {
    const int64_t number = exists() ? buffers.labels[index] : -1;
    const bool here = first_class <= number && number < first_class + length;
    float weight = 1.0f;
    if (number >= params->classes) {
      weight = kNaN;
    } else if (number >= 0 && has(kClassWeights)) {
      weight = buffers.class_weights[number];
    }
    return Label{
        number >= 0,
        number >= params->classes,
        here ? int(number - first_class) : -kPackSize,
        weight};
  }

  // Says whether the mask lets the row count. If not, this writes zeros for its
  // gradients, and leaves its passes empty. A kernel calls it first.
  INLINE bool apply_mask() thread {
    if (!has(kMask) || !exists() || buffers.mask[index]) {
      return true;
    }
    for (Cursor cursor = pass(); cursor.more(); cursor.next()) {
      if (params->inputs_grad) {
        set_inputs_grad(cursor, filled(0.0f));
      }
      if (params->targets_grad) {
        set_targets_grad(cursor, filled(0.0f));
      }
    }
    last_pass = -1; // As in the rows that count.
    length = 0;
    return false;
  }

  // Gives 0 outside the row.
  INLINE Pack class_weights(Cursor cursor) const thread {
    const bool row_is_aligned = (origin - first_class) % kPackSize == 0;
    return cursor.read(
        buffers.class_weights,
        first_class,
        params->aligned && row_is_aligned,
        0.0f);
  }

  INLINE Pack class_indices(Cursor cursor) const thread {
    return pack_indices() + float(int(first_class) + cursor.start);
  }

  // A list of K classes.

  INLINE TopKWalk walk_top_k() const thread {
    return TopKWalk{top_k_list(), int(first_class)};
  }

  // Goes over the list, as a part of the latest pass. It reads logits that are
  // other threads', so a `reduce` must lie between it and the gradient's pass.
  INLINE Cursor top_k_pass() const thread {
    const int entries = is_due() && part == 0 ? params->entries : 0;
    return Cursor{team.rank * kPackSize, team.size * kPackSize, entries};
  }

  // Gives NaN for an entry that is past the last class, or repeats a class.
  INLINE TopKPack top_k(Cursor cursor) const thread {
    const TopK top = top_k_list();
    TopKPack pack{filled(-kInfinity), filled(-kInfinity)};
    for (int i = cursor.start; cursor.holds(i) && i < top.count; ++i) {
      const int own = top.index(i);
      if (own < 0) {
        continue;
      }
      const bool is_bad =
          own >= params->classes || (i > 0 && own == top.index(i - 1));
      float logit = is_bad ? kNaN : load_one(buffers.inputs, origin + own);
      if (params->inputs_cap_infinity && logit == -kInfinity) {
        logit = lowest(); // As in `for_softcap`.
      }
      pack.logits = where(cursor.is_at(i), logit, pack.logits);
      pack.log_probs = where(cursor.is_at(i), top.log_prob(i), pack.log_probs);
    }
    return pack;
  }

  // Results and gradients.

  INLINE void set_result(float value, int column = 0) const thread {
    if (is_leader() && part == 0 && params->stage == params->stages - 1) {
      buffers.result[index * params->columns + column] = value;
    }
  }

  INLINE float cotangent(int column = 0) const thread {
    return exists() && wants_grad()
        ? buffers.cotangent[index * params->columns + column]
        : 0.0f;
  }

  INLINE bool wants_grad() const thread {
    return params->inputs_grad || params->targets_grad;
  }

  INLINE void set_inputs_grad(Cursor cursor, Pack values) const thread {
    cursor.write(buffers.inputs_grad, origin, params->aligned, values);
  }

  INLINE void set_targets_grad(Cursor cursor, Pack values) const thread {
    cursor.write(buffers.targets_grad, origin, params->aligned, values);
  }

  // An element-wise loss has a result and a cotangent for every class.

  INLINE void set_results(Cursor cursor, Pack values) const thread {
    cursor.write(buffers.result, origin, params->aligned, values);
  }

  INLINE Pack cotangents(Cursor cursor) const thread {
    return cursor.read(buffers.cotangent, origin, params->aligned, 0.0f);
  }

 private:
  Buffers buffers;
  Team team;
  int64_t index; // Of the row.
  int64_t first_class; // Of the part.
  int64_t origin; // The part's first element, in a buffer of rows * classes.
  int64_t next_partial;
  int part;
  int length;
  int last_pass = -1;
  int caching_pass = -1; // The first to read the inputs.

  // A softcap lets -inf through, as padding needs. So where it should bound a
  // logit of -inf too, that logit becomes the lowest finite one.
  INLINE Pack
  for_softcap(Cursor cursor, Pack x, bool caps_infinity) const thread {
    if (!LOSS_FAST_PATH && caps_infinity) {
      x = where(cursor.inside(x) == -kInfinity, lowest(), x);
    }
    return x;
  }

  // Whether this launch is the one to make the latest pass.
  INLINE bool is_due() const thread {
    return (!has_stages() || last_pass == params->stage) && length != 0;
  }

  INLINE TopK top_k_list() const thread {
    const int64_t first = index * params->entries;
    return TopK{
        buffers.top_indices + first,
        buffers.top_log_probs + first,
        buffers.top_order + first,
        params->entries};
  }

  INLINE bool has_stages() const thread {
    return !LOSS_FAST_PATH && params->stages > 1;
  }

  // The grid's last teams may lie past the last row.
  INLINE bool exists() const thread {
    return index < params->rows;
  }

  // Whether this is the one thread that writes the team's scalars.
  INLINE bool is_leader() const thread {
    return exists() && team.rank == 0;
  }
};
