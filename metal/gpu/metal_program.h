// The text that Metal compiles, once csrc/backend/variant.cpp has named the
// variant and written out the arguments.

#include "metal_prelude.h"

#include "program.h"

// Every buffer arrives as bytes, so that any array can stand in for one that
// the launch does not use.
[[kernel]] void run_loss(
    BUFFERS_AND_PARAMS,
    uint3 group [[threadgroup_position_in_grid]],
    uint3 position [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[losses::kScratchFloats];
#define TYPED(number, name, Element, extent) \
  reinterpret_cast<device losses::Element*>(name),
  losses::Buffers buffers{FOR_EACH_BUFFER(TYPED)};
  // Metal assumes that two arguments never overlap. Through one pointer, the
  // compiler keeps an element's read ahead of its write.
  if (params.inputs_grad == losses::kInPlace) {
    buffers.inputs_grad = buffers.inputs;
  }
  if (params.targets_grad == losses::kInPlace) {
    buffers.targets_grad = buffers.targets;
  }
  losses::run(&params, buffers, scratch, group.x, group.y, position.x);
}
