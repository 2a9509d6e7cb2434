// The table of losses. Each back end's kernels, the primitive's checks of its
// operands, `python -m mlx_losses check` and the tests of the back ends are all
// made from it. A row gives:
//
// - The name of the loss, of its kernel here, and of its formula in
//   csrc/reference/.
// - What the CPU compiles: BOTH_PATHS where the fast path is worth its build
//   time, ALL_PATHS where a fast path with a softcap is too, or else
//   GENERAL_PATH. A GPU has both paths of every kernel. With NO_KERNEL, every
//   back end runs the reference formula. A LATTICE has only the general path
//   and only float32, and its rows are whole sequences.
// - The operands that it needs, and those that it may be given, from
//   interface/buffers.h.
// - How many operands get gradients: none, the inputs, or the targets too.
// - How many results it has for each row; or kElementwise for one per class, or
//   kListed for one per entry of its list of classes.
// clang-format off
#define FOR_EACH_LOSS(X)                                                       \
  X(cross_entropy, ALL_PATHS,                                                  \
    {kInputs, kLabels},  {kClassWeights}, 1, 1)                                \
  X(cross_entropy_shard, GENERAL_PATH,                                         \
    {kInputs, kLabels},  {kClassWeights}, 1, kShardColumns)                    \
  X(soft_cross_entropy, GENERAL_PATH,                                          \
    {kInputs, kTargets}, {kMask, kClassWeights}, 2, 1)                         \
  X(token_stats, ALL_PATHS,                                                    \
    {kInputs, kLabels},  {},              1, kStatColumns)                     \
  X(kl_probs, GENERAL_PATH,                                                    \
    {kInputs, kTargets}, {kMask},         2, 1)                                \
  X(kl_probs_elementwise, GENERAL_PATH,                                        \
    {kInputs, kTargets}, {},              2, kElementwise)                     \
  X(kl_logits_and_probs, BOTH_PATHS,                                           \
    {kInputs, kTargets}, {kMask},         2, 1)                                \
  X(kl_logits, BOTH_PATHS,                                                     \
    {kInputs, kTargets}, {kMask},         2, 1)                                \
  X(js_logits, BOTH_PATHS,                                                     \
    {kInputs, kTargets}, {kMask},         2, 1)                                \
  X(compare, BOTH_PATHS,                                                       \
    {kInputs, kTargets, kLabels}, {},     0, kComparisonColumns)               \
  X(top_k_kl, BOTH_PATHS,                                                      \
    {kInputs, kTopIndices, kTopLogProbs, kTopOrder}, {kMask}, 1, 1)            \
  X(log_probs, BOTH_PATHS,                                                     \
    {kInputs, kTopIndices, kTopOrder}, {kMask}, 1, kListed)                    \
  X(ctc, LATTICE,                                                              \
    {kInputs, kTopIndices}, {},           1, 1)                                \
  X(transducer, LATTICE,                                                       \
    {kInputs, kTopIndices}, {},           1, 1)                                \
  X(js_probs, NO_KERNEL,                                                       \
    {kInputs, kTargets}, {kMask},         2, 1)                                \
  X(kl_logits_and_probs_elementwise, NO_KERNEL,                                \
    {kInputs, kTargets}, {},              2, kElementwise)                     \
  X(kl_logits_elementwise, NO_KERNEL,                                          \
    {kInputs, kTargets}, {},              2, kElementwise)                     \
  X(js_logits_elementwise, NO_KERNEL,                                          \
    {kInputs, kTargets}, {},              2, kElementwise)                     \
  X(js_probs_elementwise, NO_KERNEL,                                           \
    {kInputs, kTargets}, {},              2, kElementwise)
// clang-format on

enum { kElementwise = 0, kListed = -1 };

enum Stat { kLogProb, kEntropy, kLogSumExp, kPrediction, kStatColumns };

enum ComparisonColumn {
  kForwardKl,
  kReverseKl,
  kTotalVariation,
  kInputsLogProb,
  kTargetsLogProb,
  kInputsPrediction,
  kTargetsPrediction,
  kComparisonColumns,
};

enum ShardColumn {
  kShardLoss, // Under the shard's own softmax.
  kShardLogSum, // Its logsumexp, less its largest score.
  kShardMax, // Its largest capped logit. This has no gradient,
  kShardMass, // and nor has the target's mass in this shard.
  kShardColumns,
};

// The kernels, for a back end that has included core/core.h. A file may use
// those above it.
#ifdef FOR_PACKS
// clang-format off
#include "cross_entropy.h"
#include "cross_entropy_shard.h"
#include "soft_cross_entropy.h"
#include "token_stats.h"
#include "kl_probs.h"
#include "kl_logits_and_probs.h"
#include "kl_logits.h"
#include "js_logits.h"
#include "compare.h"
#include "top_k_kl.h"
#include "log_probs.h"
#include "../lattices/sequence.h"
#include "../lattices/ctc.h"
#include "../lattices/transducer.h"
// clang-format on
#endif
