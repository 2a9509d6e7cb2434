// The Row of the CPU's fast path, which computes each exp once.
//
// Unlike a GPU, a CPU runs out of arithmetic before bandwidth, and has the
// cache for a whole row of exps. So the first pass only finds the max, a tight
// loop then computes and stores the exps, and later passes read them.

struct StoredSoftmax : Softmax {
  const float* exps;

  INLINE SoftmaxPack at(Cursor cursor, Pack logits) const {
    return {logits - row_max, get_pack(exps + cursor.start), logits};
  }
};

// Returns this thread's room for one operand's exps. Only the pages that rows
// reach are ever touched.
NOINLINE float* room_for_exps(Buffer operand) {
  struct alignas(64) Room {
    float exps[2][kLongestWholeRow];
  };
  thread_local const std::unique_ptr<Room> room(new Room);
  return room->exps[operand];
}

// Finds a row's max, in the place of a SoftmaxReducer.
template <bool kWithWeightedSum>
struct MaxSearch {
  Buffer operand;
  Scaling scaling;
  Lanes running_max = splat(-kInfinity); // The same in every lane.
  int pack_of_max = -1;
  int classes = 0; // An ignored row has an empty pass, and so gets no exps.

  INLINE Pack add(Cursor cursor, Pack logits) {
    const Lanes top = lane_max(logits);
    if (any(running_max < top)) [[unlikely]] {
      running_max = splat(Team{}.max(top));
      pack_of_max = cursor.start;
    }
    classes = cursor.length;
    return logits;
  }
};

// Also keeps the logits that it is given, as they are not those in memory.
struct SubsetSearch : MaxSearch<false> {
  float* copy;

  INLINE void add(Cursor cursor, Pack logits) {
    put_pack(copy + cursor.start, MaxSearch::add(cursor, logits));
  }
};

template <Type kType, bool kIsSubset, bool kWithWeightedSum>
NOINLINE StoredSoftmax
store_exps(void* row, MaxSearch<kWithWeightedSum> search) {
  const Pointer logits{row, kType};
  const float found = search.running_max[0];
  const float row_max = kIsSubset ? max(found, lowest()) : found;
  float* const stored = room_for_exps(search.operand);
  Sum sum, weighted_sum;
  auto add = [&](int start, Pack x) __attribute__((always_inline)) {
    const Pack offset = x - row_max;
    Pack exps = search.scaling.exp_of(offset);
    put_pack(stored + start, exps);
    if (start == search.pack_of_max) [[unlikely]] {
      // The max's own term stays out of the sum, but those of its equals do
      // not.
      const Pack maxes = where(x == row_max, pack_indices(), -1.0f);
      exps = where(maxes == Team{}.max(lane_max(maxes)), 0.0f, exps);
    }
    sum.add(exps);
    if (kWithWeightedSum) {
      weighted_sum.add(weigh(exps, offset));
    }
  };

  int start = 0;
  for (; start + kPackSize <= search.classes; start += kPackSize) {
    // The next row's first pass has no arithmetic to hide its waiting behind.
    prefetch<false>(logits, search.classes + start);
    add(start,
        kIsSubset ? get_pack(stored + start) : load_from_cache(logits, start));
  }
  if (const int left = search.classes - start) {
    add(start,
        kIsSubset ? get_pack(stored + start)
                  : load_range(logits, start, 0, left, -kInfinity));
  }
  Team team;
  // A row with no finite max has no softmax, so its sum becomes NaN.
  const float others = sum.join(team) + (row_max - row_max);
  return {{search.scaling, found, others, weighted_sum.join(team)}, stored};
}

class StoringRow : public Row<Buffers> {
 public:
  using RowSoftmax = StoredSoftmax;

  INLINE
  StoringRow(const Params* p, const Buffers& b, Team team, int64_t number)
      : Row(p, b, team, number), buffers_(b), origin_(number * p->classes) {}

  INLINE MaxSearch<false> softmax_reducer(Buffer operand) const {
    return {operand, scaling_of(operand)};
  }

  INLINE MaxSearch<true> weighted_softmax_reducer(Buffer operand) const {
    return {operand, scaling_of(operand)};
  }

  INLINE SubsetSearch subset_reducer() const {
    return {softmax_reducer(kInputs), room_for_exps(kInputs)};
  }

  INLINE StoredSoftmax subset_softmax(SubsetSearch search) const {
    return softmax<true, false>(search);
  }

  template <bool kIsSubset = false, bool kWithWeightedSum>
  INLINE StoredSoftmax softmax(MaxSearch<kWithWeightedSum> search) const {
    const Pointer logits =
        search.operand == kInputs ? buffers_.inputs : buffers_.targets;
    void* const row = address(logits, origin_);
    switch (logits.type) {
      case Type::bfloat16:
        return store_exps<Type::bfloat16, kIsSubset>(row, search);
      case Type::float16:
        return store_exps<Type::float16, kIsSubset>(row, search);
      default:
        return store_exps<Type::float32, kIsSubset>(row, search);
    }
  }

 private:
  const Buffers& buffers_;
  const int64_t origin_;
};
