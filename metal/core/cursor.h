// One thread's position in a pass over a row, or over its part of a split row.
struct Cursor {
  int start; // Of the pack, in the part. Negative where the row is unaligned.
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

  // Marks the element of the pack that lies at `position`.
  INLINE Mask is_at(int position) const thread {
    return pack_indices() == float(position - start);
  }

  // Returns `values`, with 0 for the elements that lie outside the part.
  INLINE Pack inside(Pack values) const thread {
    if (is_whole()) {
      return values;
    }
    const Pack head = where(pack_indices() < float(end_index()), values, 0.0f);
    return where(pack_indices() < float(first_index()), 0.0f, head);
  }

  // `origin` is the index of the part's first element. Elements outside the
  // part read as `padding`, and are not written.
  template <typename Pointer>
  INLINE Pack
  read(Pointer from, int64_t origin, bool aligned, float padding) const thread {
    return moves_whole(aligned)
        ? load(from, origin + start)
        : load_range(from, origin + start, first_index(), end_index(), padding);
  }

  template <typename Pointer>
  INLINE void write(Pointer to, int64_t origin, bool aligned, Pack values)
      const thread {
    if (moves_whole(aligned)) {
      store(to, origin + start, values);
    } else {
      store_range(to, origin + start, first_index(), end_index(), values);
    }
  }

  // Whether the pack can be loaded and stored with vector instructions.
  INLINE bool moves_whole(bool aligned) const thread {
    return (aligned || !kAlignsPacks) && is_whole();
  }

 private:
  INLINE bool is_whole() const thread {
    return 0 <= start && start + kPackSize <= length;
  }

  INLINE int first_index() const thread {
    return start < 0 ? -start : 0;
  }

  INLINE int end_index() const thread {
    return length - start < kPackSize ? length - start : int(kPackSize);
  }
};
