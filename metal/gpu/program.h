// One kernel for one pair of types, in the part of Metal that CUDA shares.

namespace losses {

#include "../params.h"

#include "lanes.h"

#include "../pack.h"

#include "memory.h"
#include "team.h"

#include "../kernels.h"

using loss_int64 = int64_t;

// csrc/params.h gives their shapes.
struct Buffers {
  device LOSS_INPUT* inputs;
  device LOSS_TARGET* targets;
  device float* weights;
  device float* cotangent;
  device float* loss;
  device LOSS_INPUT* inputs_grad;
  device LOSS_TARGET* targets_grad;
  device float* partials;
  threadgroup Block<LOSS_INPUT>* kept;
};

INLINE void run(
    const constant Params* params,
    Buffers buffers,
    threadgroup float* scratch,
    int group_x,
    int group_y,
    int position) {
  // Metal assumes that two arguments never overlap. Through one pointer, the
  // compiler keeps an element's read ahead of its write.
  if (params->inputs_grad == kInPlace) {
    buffers.inputs_grad = buffers.inputs;
  }
  if (params->targets_grad == kInPlace) {
    buffers.targets_grad = buffers.targets;
  }
  const int64_t group = int64_t(group_y) * params->grid_width + group_x;
  const int64_t number =
      group * params->teams_per_group + position / params->team_size;
  const Team team{position % params->team_size, params->team_size, scratch, 0};
  Row<Buffers> row(params, buffers, team, number);
  LOSS_KERNEL(row);
}

} // namespace losses
