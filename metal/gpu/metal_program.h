// The text that Metal compiles, once csrc/backend/variant.cpp has named the
// variant and written out the arguments.

#include "metal_prelude.h"

#include "program.h"

// Every buffer arrives as bytes, so that any array can stand in for one that
// the launch does not use.
[[kernel]] void run_loss(
    BUFFERS_AND_PARAMS,
    threadgroup losses::Block<losses::Input>* cache [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint3 position [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[losses::kScratchFloats];
#define TYPED(number, name, Element, extent) \
  reinterpret_cast<device losses::Element*>(name),
  const losses::Buffers buffers{FOR_EACH_BUFFER(TYPED) cache};
  losses::run(&params, buffers, scratch, group.x, group.y, position.x);
}
