// A row's class label. A negative one means that the row is ignored.
struct Label {
  bool counted;
  bool is_past_the_end;
  int position; // In this part; outside every pack if it is not in the part.
  bool is_own; // Whether it lies in one of this thread's packs.
  float weight; // Of its class. NaN past the last class.
};

// The logit of a label's class.
struct LabelLogit {
  float capped;
  float cap_derivative; // Only the thread that owns the label has it.
};
