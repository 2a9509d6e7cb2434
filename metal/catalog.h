// Every kernel, and its form. The CPU's table, the GPU's variants and the
// checks of both are made from this list.
#define FOR_EACH_KERNEL(X)                 \
  X(cross_entropy, kLabels)                \
  X(cross_entropy_slice, kLabelsToColumns) \
  X(soft_cross_entropy, kRows)             \
  X(token_stats, kLabelsToColumns)         \
  X(kl_given, kRows)                       \
  X(kl_given_elementwise, kElements)       \
  X(kl_mixed, kRows)                       \
  X(kl_logits, kRows)                      \
  X(js_logits, kRows)

enum Form {
  kLabels, // A label for each row gives a loss for each row.
  kLabelsToColumns, // The same gives kColumns values for each row.
  kRows, // Targets in the inputs' shape give a loss for each row.
  kElements, // The same give a loss for each element.
};

constexpr bool takes_labels(Form form) {
  return form == kLabels || form == kLabelsToColumns;
}
