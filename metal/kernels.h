// Everything above a back end's Lanes, Team, loads and stores.

#include "arithmetic.h"
#include "row.h"

#include "cross_entropy.h"
#include "kl_div.h"

#define FOR_EACH_KERNEL(X)    \
  X(cross_entropy)            \
  X(kl_log_probs)             \
  X(kl_log_probs_elementwise) \
  X(kl_probs)                 \
  X(kl_probs_elementwise)     \
  X(kl_logits)
