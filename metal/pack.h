// A Pack is what one thread handles in one step: kPackWidth values of the back
// end's `Lanes`, which is a float on a GPU and a vector register on a CPU.
// Its operators let a loss be written once, as array arithmetic.

enum { kPackSize = kPackWidth * kLanes };

#define EACH(i) UNROLL for (int i = 0; i < kPackWidth; ++i)

struct Pack {
  Lanes at[kPackWidth];

  INLINE Pack() thread {}

  // Repeats a float or a Lanes.
  template <typename Value>
  INLINE Pack(Value value) thread {
    EACH(i) at[i] = splat(value);
  }
};

struct Mask {
  LaneMask at[kPackWidth];
};

#define RETURN_EACH(Result, expression) \
  Result result;                        \
  EACH(i) result.at[i] = expression;    \
  return result;

#define PACK_OPERATOR(Result, Operand, op)          \
  INLINE Result operator op(Operand a, Operand b) { \
    RETURN_EACH(Result, a.at[i] op b.at[i])         \
  }

PACK_OPERATOR(Pack, Pack, +)
PACK_OPERATOR(Pack, Pack, -)
PACK_OPERATOR(Pack, Pack, *)
PACK_OPERATOR(Pack, Pack, /)
PACK_OPERATOR(Mask, Pack, <)
PACK_OPERATOR(Mask, Pack, ==)

INLINE Pack operator-(Pack x) {
  RETURN_EACH(Pack, -x.at[i])
}

INLINE Pack abs(Pack x) {
  RETURN_EACH(Pack, abs(x.at[i]))
}

INLINE Pack exp(Pack x) {
  exp_in_place(x.at);
  return x;
}

INLINE Pack log(Pack x) {
  RETURN_EACH(Pack, log(x.at[i]))
}

INLINE Pack where(Mask mask, Pack yes, Pack no) {
  RETURN_EACH(Pack, where(mask.at[i], yes.at[i], no.at[i]))
}

// 0, 1, 2, ... kPackSize - 1.
INLINE Pack slot_numbers() {
  RETURN_EACH(Pack, lane_numbers() + float(i * kLanes))
}

INLINE bool any(Mask mask) {
  bool found = false;
  EACH(i) found = any(mask.at[i]) || found;
  return found;
}

INLINE Lanes lane_sum(Pack x) {
  Lanes sum = x.at[0];
  UNROLL for (int i = 1; i < kPackWidth; ++i) sum = sum + x.at[i];
  return sum;
}

INLINE Lanes lane_max(Pack x) {
  Lanes top = x.at[0];
  UNROLL for (int i = 1; i < kPackWidth; ++i) top = max(top, x.at[i]);
  return top;
}
