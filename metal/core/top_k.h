// A row's K listed classes, perhaps with a teacher's log-probabilities. The
// entries are numbered in rising order of class, so any padding comes first.
struct TopK {
  const device int32_t* indices;
  const device float* log_probs;
  const device int32_t* order; // Sorts the two above by class.
  int count;

  // Gives an entry's class: negative for padding, and past every class where
  // there is no such entry.
  INLINE int index(int entry) const thread {
    return entry < count ? indices[order[entry]] : 0x7fffffff;
  }

  // Gives an entry's place in the caller's list.
  INLINE int place(int entry) const thread {
    return order[entry];
  }

  INLINE float log_prob(int entry) const thread {
    return log_probs[order[entry]];
  }
};

// Finds the listed classes in each pack of a pass that runs forwards.
struct TopKWalk {
  TopK top;
  int first_class; // Of the part.
  int entry = -1;
  int position = -2 * kPackSize; // Of that entry's class, in the part.

  // Says whether the pack holds the class of the current entry. It first skips
  // the entries before the pack, which are padding or other threads'.
  INLINE bool finds(Cursor cursor) thread {
    if (position >= cursor.start + kPackSize) {
      return false;
    }
    const int start = cursor.start < 0 ? 0 : cursor.start;
    if (position < start) {
      int low = entry + 1;
      for (int high = top.count; low < high;) {
        const int middle = low + (high - low) / 2;
        const bool is_before = top.index(middle) < first_class + start;
        low = is_before ? middle + 1 : low;
        high = is_before ? high : middle;
      }
      go_to(low);
    }
    return position < cursor.start + kPackSize;
  }

  INLINE void go_to(int number) thread {
    entry = number;
    position = top.index(entry) - first_class;
  }

  // Returns `x`, with -inf for each listed class in this pack.
  INLINE Pack hide(Cursor cursor, Pack x) thread {
    for (; finds(cursor); go_to(entry + 1)) {
      x = where(cursor.is_at(position), -kInfinity, x);
    }
    return x;
  }
};

// One pack of entries. Padding is -inf on both sides.
struct TopKPack {
  Pack logits;
  Pack log_probs;
};

// One pack of the list, in the caller's order. Padding is 0 in all three.
struct ListedPack {
  Pack used; // 1 for each entry that is no padding.
  Pack logits;
  Pack cotangents;
};
