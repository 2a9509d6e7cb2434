// A row's class label. A negative one means that the row is ignored.
struct Label {
  bool counted;
  bool is_past_the_end;
  int position; // In this part; outside every pack if it is not in the part.
  float weight; // Of its class. NaN past the last class.
  Sum picked = Sum{};

  // Notes the label's element of `x`, if this pack holds it. Reading the logit
  // from memory instead would race with the thread that writes its gradient.
  INLINE void pick(Cursor cursor, Pack x) thread {
    if (cursor.holds(position)) {
      picked.add(where(cursor.is_at(position), x, 0.0f));
    }
  }

  // Returns `x`, with `value` in the label's element.
  INLINE Pack put(Cursor cursor, Pack x, float value) const thread {
    if (cursor.holds(position)) {
      x = where(cursor.is_at(position), value, x);
    }
    return x;
  }
};
