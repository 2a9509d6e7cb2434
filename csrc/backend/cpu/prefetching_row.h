// The Row of the CPU's general path, which asks for its operands ahead of time.
class PrefetchingRow : public Row<Buffers> {
 public:
  using Row::Row;

  INLINE Pack inputs(Cursor cursor, float padding = -kInfinity) {
    // A later pass finds them in cache, if it needs them at all.
    if (last_pass == 0 || path.has_split_rows) {
      prefetch<Intent::read>(buffers.inputs, cursor.start, kReadAhead);
    }
    return Row::inputs(cursor, padding);
  }

  INLINE Pack targets(Cursor cursor, float padding = -kInfinity) {
    prefetch<Intent::read>(buffers.targets, cursor.start, kReadAhead);
    return Row::targets(cursor, padding);
  }
};
