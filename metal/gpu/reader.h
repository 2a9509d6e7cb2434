// Reads one operand of a row, and holds a batch of it in registers. Several
// loads are then in flight at once, and a pass that starts where the last one
// ended does not load that batch again.
template <typename T, int kBatch>
class Reader {
 public:
  // Loads the batch that this pack starts, if it starts one that is not held.
  INLINE void fetch(Cursor cursor, device T* from) thread {
    if (cursor.slot != 0) {
      return;
    }
    UNROLL for (int slot = 0; slot < kBatch; ++slot) {
      const Cursor pack = cursor.in_slot(slot);
      if (cursor.start != held && pack.more()) {
        batch[slot] = load_words(from, pack.start);
      }
    }
    held = cursor.start;
  }

  INLINE Pack read(Cursor cursor, device T* from, float padding) thread {
    if (cursor.slot < 0) {
      return cursor.read(from, padding);
    }
    // Without this branch, a compiler short of registers delays the loads.
    if (cursor.start != held) {
      fetch(cursor, from);
    }
    return unpack(batch[cursor.slot]);
  }

 private:
  Words<T> batch[kBatch];
  int held = -kPackSize; // Where the batch starts.
};
