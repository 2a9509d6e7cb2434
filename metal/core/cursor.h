// Where one of a thread's packs lies in a row, or in its part of a split row.
struct Cursor {
  int start; // Of the pack, in the part. Negative where the row is unaligned.
  int stride; // To the thread's next pack.
  int length; // Of the part.
  int slot = -1; // In its batch, if it is in one. See pass.h.

  INLINE bool more() const thread {
    return slot < 0 ? start < length : is_whole();
  }

  INLINE void next() thread {
    start += stride;
  }

  INLINE explicit operator bool() const thread {
    return more();
  }

  // Returns the thread's pack in that slot, for a batch that starts here. Its
  // `more` says whether there is a whole pack.
  INLINE Cursor in_slot(int number) const thread {
    return Cursor{start + number * stride, stride, length, number};
  }

  INLINE bool fills_slot(int number) const thread {
    const Cursor pack = in_slot(number);
    return pack.more();
  }

  INLINE bool holds(int position) const thread {
    return unsigned(position) - unsigned(start) < unsigned(kPackSize);
  }

  // Marks the element of the pack that lies at `position`.
  INLINE Mask is_at(int position) const thread {
    return pack_indices() == float(position - start);
  }

  // Returns `values`, with 0 for the elements that lie outside the part.
  INLINE Pack inside(Pack values) const thread {
    if (slot >= 0 || is_whole()) {
      return values;
    }
    const Pack head = where(pack_indices() < float(end_index()), values, 0.0f);
    return where(pack_indices() < float(first_index()), 0.0f, head);
  }

  // The pointer is to the part's first element. Elements outside the part read
  // as `padding`, and are not written. A buffer is `aligned` if its packs lie
  // as those of the inputs do.
  template <typename Pointer>
  INLINE Pack
  read(Pointer from, float padding, bool aligned = true) const thread {
    return moves_whole(aligned)
        ? load(from, start)
        : load_range(from, start, first_index(), end_index(), padding);
  }

  template <typename Pointer>
  INLINE void write(Pointer to, Pack values) const thread {
    if (moves_whole(true)) {
      store(to, start, values);
    } else {
      store_range(to, start, first_index(), end_index(), values);
    }
  }

 private:
  // Whether the pack can be loaded and stored with vector instructions.
  INLINE bool moves_whole(bool aligned) const thread {
    return kAlignsPacks ? slot >= 0 && aligned : is_whole();
  }

  // Unsigned, so that one comparison rules out both ends of the part.
  INLINE bool is_whole() const thread {
    return unsigned(start) <
        unsigned(length < kPackSize ? 0 : length - kPackSize + 1);
  }

  INLINE int first_index() const thread {
    return start < 0 ? -start : 0;
  }

  INLINE int end_index() const thread {
    return length - start < kPackSize ? length - start : int(kPackSize);
  }
};
