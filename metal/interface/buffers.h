// Every array that a kernel can read or write. The launchers, the entry points
// and the checks of shapes are all made from this list.
//
// A row gives a buffer's number and name, the type of its elements, and its
// shape. `Input` and `Target` are the float types that the caller passed.
// clang-format off
#define FOR_EACH_BUFFER(X)                                                     \
  /* Operands. Only the first two can have gradients. */                       \
  X(kInputs,       inputs,        Input,   kPerElement)                        \
  X(kTargets,      targets,       Target,  kPerElement)                        \
  X(kLabels,       labels,        Integer, kPerRow)                            \
  X(kMask,         mask,          Boolean, kPerRow)                            \
  X(kClassWeights, class_weights, Float,   kPerClass)                          \
  X(kTopIndices,   top_indices,   Index,   kPerEntry)                          \
  X(kTopLogProbs,  top_log_probs, Float,   kPerEntry)                          \
  X(kTopOrder,     top_order,     Index,   kPerEntry)                          \
  X(kCotangent,    cotangent,     Float,   kPerResult)                         \
  /* What a kernel writes. */                                                  \
  X(kResult,       result,        Float,   kPerResult)                         \
  X(kInputsGrad,   inputs_grad,   Input,   kPerElement)                        \
  X(kTargetsGrad,  targets_grad,  Target,  kPerElement)                        \
  X(kPartials,     partials,      Float,   kPerPart)
// clang-format on

#define BUFFER_NUMBER(number, name, Element, extent) number,
enum Buffer { FOR_EACH_BUFFER(BUFFER_NUMBER) kBufferCount };
#undef BUFFER_NUMBER

enum Extent {
  kPerElement, // (rows, classes)
  kPerRow, // (rows)
  kPerClass, // (classes)
  kPerEntry, // (rows, K), for some of the classes, or a lattice's integers.
  kPerResult, // As the table of losses declares.
  kPerPart, // (rows, kMaxPartials, parts), for a split row's partial results;
  // or a lattice's scratch memory.
};
