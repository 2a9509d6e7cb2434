// One kernel for one pair of types, in the part of Metal that CUDA shares.

namespace losses {

// clang-format off
#include "../interface/buffers.h"
#include "../interface/options.h"
#include "../interface/params.h"
#include "lanes.h"
#include "../core/pack.h"
#include "memory.h"
#include "../core/cursor.h"
#include "reader.h"
#include "team.h"
#include "../core/core.h"
#include "../losses/table.h"
// clang-format on

// The types of the elements in interface/buffers.h.
using Input = LOSS_INPUT;
using Target = LOSS_TARGET;
using Float = float;
using Integer = int64_t;
using Index = int32_t;
using Boolean = bool;

struct Buffers {
#define BUFFER_FIELD(number, name, Element, extent) device Element* name;
  FOR_EACH_BUFFER(BUFFER_FIELD)

  enum { kBatch = LOSS_BATCH };
  using InputsReader = Reader<Input, kBatch>;
  using TargetsReader = Reader<Target, kBatch>;
};

INLINE void run(
    const constant Params* params,
    Buffers buffers,
    threadgroup float* scratch,
    int group_x,
    int group_y,
    int position) {
  const int64_t group = int64_t(group_y) * params->grid_width + group_x;
  const int64_t number =
      group * params->teams_per_group + position / params->team_size;
  const Team team{position % params->team_size, params->team_size, scratch, 0};
  const Path path{!LOSS_FAST_PATH, !LOSS_FAST_PATH, !LOSS_FAST_PATH};
  Row<Buffers> row(params, buffers, team, path, number);
  LOSS_KERNEL(row);
}

} // namespace losses
