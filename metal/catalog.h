// Every kernel, and what its targets are. The CPU's table, the GPU's variants
// and the checks of both are made from this list.
#define FOR_EACH_KERNEL(X)               \
  X(cross_entropy, kLabels)              \
  X(kl_log_probs, kRows)                 \
  X(kl_log_probs_elementwise, kElements) \
  X(kl_probs, kRows)                     \
  X(kl_probs_elementwise, kElements)     \
  X(kl_logits, kRows)

enum Targets { kLabels, kRows, kElements };
