// The scalars of one launch. The host and the kernels compile this same text,
// so both sides agree on its layout.
struct Params {
  int64_t rows;
  int64_t classes;

  // A long row is cut into parts, and each part goes to one team of threads.
  int32_t parts;
  int32_t part_length;
  // Teams cannot wait for each other, so a cut row takes one launch per sweep.
  int32_t stage;
  int32_t stages;

  // GPU only.
  int32_t team_size;
  int32_t teams_per_group;
  int32_t grid_width;
  int32_t kept_classes; // Of the inputs, in threadgroup memory between sweeps.
  int32_t aligned; // Every operand starts on a 16-byte boundary.

  // Gradients: one of the `Gradient` values each.
  int32_t inputs_grad;
  int32_t targets_grad;

  // Options are values, not variants, so a schedule compiles nothing new.
  int32_t inputs_space;
  int32_t targets_space;
  float inputs_gain; // scaling.h explains these four.
  float inputs_squeeze;
  float targets_gain;
  float targets_squeeze;
  int32_t inputs_cap_infinity; // Whether the cap bounds -inf too.
  int32_t targets_cap_infinity;
  int32_t has_class_weights;
  int32_t has_mask; // In place of the class weights.
  int32_t slices;
  float label_smoothing;
  float z_loss;
  float eps;
  float beta;
  float one_minus_beta; // Rounded on its own, as beta may be close to 1.
};

enum Gradient { kNoGradient, kNewBuffer, kInPlace };

enum Space { kLogits, kLogProbs, kProbs };

// The columns of token_stats' result, and of cross_entropy_slice's.
enum { kColumns = 4 };
enum Stat { kLogProb, kEntropy, kLogSumExp, kPrediction };
enum SliceResult {
  kSliceLoss, // Under the slice's own softmax.
  kSliceLogSum, // Its logsumexp, less the top's score.
  kSliceTop, // The largest squashed logit. It has no gradient,
  kSliceMass, // and nor has the target's mass in this slice.
};

enum Limits {
  // What a loss may use of a cut row: sweeps, and floats handed between stages.
  kMaxSweeps = 3,
  kMaxPartials = 8,
  // Two rounds of one float per simdgroup.
  kScratchFloats = 64,
};
