// The text that Metal compiles, once csrc/gpu/source.cpp has named the variant.

#include "metal_prelude.h"

#include "program.h"

// The buffer indices are the `Slot` values of csrc/params.h.
[[kernel]] void run_loss(
    device losses::LOSS_INPUT* inputs [[buffer(0)]],
    device losses::LOSS_TARGET* targets [[buffer(1)]],
    device float* weights [[buffer(2)]],
    device float* cotangent [[buffer(3)]],
    device float* loss [[buffer(4)]],
    device losses::LOSS_INPUT* inputs_grad [[buffer(5)]],
    device losses::LOSS_TARGET* targets_grad [[buffer(6)]],
    device float* partials [[buffer(7)]],
    const constant losses::Params& params [[buffer(8)]],
    threadgroup losses::Block<losses::LOSS_INPUT>* kept [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint3 position [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[losses::kScratchFloats];
  const losses::Buffers buffers{
      inputs,
      targets,
      weights,
      cotangent,
      loss,
      inputs_grad,
      targets_grad,
      partials,
      kept};
  losses::run(&params, buffers, scratch, group.x, group.y, position.x);
}
