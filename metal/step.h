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

  // `values`, but 0 in the slots that lie outside the part.
  INLINE Pack inside(Pack values) const thread {
    if (is_whole()) {
      return values;
    }
    const Pack kept = where(slot_numbers() < float(end_slot()), values, 0.0f);
    return where(slot_numbers() < float(first_slot()), 0.0f, kept);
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

  INLINE bool moves_whole(bool aligned) const thread {
    return (aligned || !kAlignsPacks) && is_whole();
  }

 private:
  INLINE bool is_whole() const thread {
    return 0 <= start && start + kPackSize <= length;
  }

  INLINE int first_slot() const thread {
    return start < 0 ? -start : 0;
  }

  INLINE int end_slot() const thread {
    return length - start < kPackSize ? length - start : int(kPackSize);
  }
};
