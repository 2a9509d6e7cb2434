// One thread's walk over a row. A GPU takes the packs that are whole and
// aligned in batches of kBatch: it loads a batch at once, and its code for them
// tests no bounds. Any other pack is single, as all packs are on a CPU.
//
// Each step of a pass has a batch, which may be short, and then a single pack
// or none.
template <int kBatch>
struct Pass {
  Cursor first; // Of this step.
  bool has_batches;
  int step; // Negative in a pass that runs backwards.
  int lowest_start; // Of any step.

  INLINE bool more() const thread {
    return (!kReversesSecondPass || lowest_start <= first.start) &&
        first.more();
  }

  INLINE void next() thread {
    first.start += step;
  }

  // The slot after the batch is that of the single pack. A full batch has none.
  INLINE bool has_slot(int slot) const thread {
    const Cursor last = at(kBatch - 1);
    return slot < kBatch || kBatch == 0 || !last.more();
  }

  INLINE Cursor at(int slot) const thread {
    const Cursor batch{
        first.start, first.stride, has_batches ? first.length : 0};
    if (slot < kBatch) {
      return batch.in_slot(slot);
    }
    int start = first.start;
    if (kBatch > 0 && has_batches) {
      UNROLL for (int i = 0; i < kBatch - 1; ++i) {
        start += first.start < 0 || batch.fills_slot(i) ? first.stride : 0;
      }
    }
    return Cursor{start, first.stride, first.length};
  }
};

// Starts the pass of the thread whose first pack is `first`.
template <int kBatch>
INLINE Pass<kBatch> pass_from(Cursor first, bool aligned, bool backwards) {
  const bool has_batches = kBatch > 0 && aligned;
  const int step = first.stride * (has_batches ? kBatch : 1);
  if (first.start < 0) {
    // A pack that starts before the row gets a step to itself, which keeps the
    // packs in order.
    first.start -= step - first.stride;
  }
  const int lowest_start = first.start;
  if (backwards && first.more()) {
    first.start += (first.length - 1 - first.start) / step * step;
  }
  return Pass<kBatch>{
      first, has_batches, backwards ? -step : step, lowest_start};
}

// Runs the statement that follows for each of the thread's packs. If that reads
// an operand, it must do so for every pack of the pass.
// clang-format off
#define FOR_PACKS(cursor, pass)                                                \
  for (Pass<Row::kBatch> steps = pass; steps.more(); steps.next())             \
    UNROLL for (int slot = 0; slot <= Row::kBatch; ++slot)                     \
      if (steps.has_slot(slot))                                                \
        if (Cursor cursor = steps.at(slot))
// clang-format on
