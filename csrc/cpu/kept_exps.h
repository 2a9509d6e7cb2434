// A Row for lean launches that computes each exp once. Unlike a GPU, a CPU runs
// out of arithmetic before bandwidth, and has the cache for a whole row of
// exps. So the first sweep only finds the peak, a tight loop then computes and
// keeps the exps, and later sweeps read them.

struct KeptSoftmax : Softmax {
  const float* exps;

  INLINE Classes at(Step step, Pack logits) const {
    return {logits - peak, get_pack(exps + step.start), logits};
  }
};

// This thread's. Only the pages that rows reach are ever touched.
NOINLINE float* room_for_exps(Operand operand) {
  struct alignas(64) Room {
    float exps[2][kLongestWholeRow];
  };
  thread_local const std::unique_ptr<Room> room(new Room);
  return room->exps[operand];
}

// Takes the place of a SoftmaxSum.
template <bool kWithMoment>
struct PeakSearch {
  Operand operand;
  Scaling scaling;
  Lanes peak = splat(-kInfinity); // The same in every lane.
  int leading_pack = -1;
  int classes = 0; // An ignored row has no sweep, and so gets no exps.

  INLINE Pack add(Step step, Pack logits) {
    const Lanes top = lane_max(logits);
    if (any(peak < top)) [[unlikely]] {
      peak = splat(Team{}.max(top));
      leading_pack = step.start;
    }
    classes = step.length;
    return logits;
  }
};

template <Type kType, bool kWithMoment>
NOINLINE KeptSoftmax keep_exps(void* row, PeakSearch<kWithMoment> search) {
  const Pointer logits{row, kType};
  const float peak = search.peak[0];
  float* const kept = room_for_exps(search.operand);
  Sum rest, moment;
  auto keep = [&](int start, Pack x) __attribute__((always_inline)) {
    const Pack offset = x - peak;
    Pack exps = search.scaling.exp_of(offset);
    put_pack(kept + start, exps);
    if (start == search.leading_pack) [[unlikely]] {
      // The peak's own term stays out of `rest`, but its equals' do not.
      const Pack peaks = where(x == peak, slot_numbers(), -1.0f);
      exps = where(peaks == Team{}.max(lane_max(peaks)), 0.0f, exps);
    }
    rest.add(exps);
    if (kWithMoment) {
      moment.add(weigh(exps, offset));
    }
  };

  int start = 0;
  for (; start + kPackSize <= search.classes; start += kPackSize) {
    // The next row's first sweep has no arithmetic to hide its waiting behind.
    prefetch<false>(logits, search.classes + start);
    keep(start, load_cached(logits, start));
  }
  if (const int left = search.classes - start) {
    keep(start, load_slots(logits, start, 0, left, -kInfinity));
  }
  Team team;
  // A row with no finite peak has no softmax.
  const float others = rest.join(team) + (peak - peak);
  return {{search.scaling, peak, others, moment.join(team)}, kept};
}

class KeptRow : public Row<Buffers> {
 public:
  using Found = KeptSoftmax;

  INLINE KeptRow(const Params* p, const Buffers& b, Team team, int64_t number)
      : Row(p, b, team, number), buffers_(b), origin_(number * p->classes) {}

  INLINE PeakSearch<false> exps_of(Operand operand) const {
    return {operand, scaling_of(operand)};
  }

  INLINE PeakSearch<true> exps_and_moment_of(Operand operand) const {
    return {operand, scaling_of(operand)};
  }

  // Slices have no lean variant.
  template <bool kWithMoment>
  INLINE KeptSoftmax
  softmax(PeakSearch<kWithMoment> search, bool /* is_slice */ = false) const {
    const Pointer logits =
        search.operand == kOfInputs ? buffers_.inputs : buffers_.targets;
    void* const row = address(logits, origin_);
    switch (logits.type) {
      case Type::bfloat16:
        return keep_exps<Type::bfloat16>(row, search);
      case Type::float16:
        return keep_exps<Type::float16>(row, search);
      default:
        return keep_exps<Type::float32>(row, search);
    }
  }

 private:
  const Buffers& buffers_;
  const int64_t origin_;
};
