// Reads one operand of a row, and holds a batch of it in registers. Several
// loads are then in flight at once, and a pass that starts where the last one
// ended does not load that batch again.
template <typename T, int kBatch>
class Reader {
 public:
  INLINE Pack read(Cursor cursor, device T* from, float padding) thread {
    if (cursor.slot < 0) {
      return cursor.read(from, padding);
    }
    if (cursor.slot == 0 && cursor.start != held) {
      held = cursor.start;
      UNROLL for (int slot = 0; slot < kBatch; ++slot) {
        const Cursor pack = cursor.in_slot(slot);
        if (pack.more()) {
          batch[slot] = load_words(from, pack.start);
        }
      }
    }
    return unpack(batch[cursor.slot]);
  }

 private:
  Words<T> batch[kBatch];
  int held = -kPackSize; // Where the batch starts.
};
