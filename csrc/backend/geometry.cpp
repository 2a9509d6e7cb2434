#include "csrc/backend/geometry.h"

#include <algorithm>
#include <bit>

namespace mlx_losses {
namespace {

// A multiple of every pack size, so that parts keep their row's alignment.
constexpr int64_t kPartUnit = 1 << 15;
// Every team adds up the results of all parts, so they must be few.
constexpr int64_t kMaxParts = 512;

constexpr int kSimdSize = 32;
constexpr int kClassesPerThread = 32;
constexpr int kSmallTeamsThreads = 256;
// Beyond this, threads take twice the classes. Two groups then share a core,
// and one loads while the other reduces.
constexpr int kLargeTeam = 256;
// Keeps each dimension's thread count within an int.
constexpr int64_t kMaxGridWidth = 1 << 16;

constexpr int kGpuPack = 8, kLargestPack = 64;
// In classes of a softmax.
constexpr int64_t kWorkPerState = 16, kLongestPart = 1 << 30;

int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

} // namespace

Params split_rows(int64_t rows, int64_t classes, int columns) {
  Params params{};
  params.rows = rows;
  params.classes = classes;
  params.columns = columns;
  params.parts = 1;
  params.stages = 1;
  if (columns == kElementwise) {
    params.part_length = std::min(classes, kPartUnit);
    params.parts = ceil_div(classes, kPartUnit);
  } else if (classes > kLongestWholeRow) {
    params.part_length = ceil_div(classes, kMaxParts * kPartUnit) * kPartUnit;
    params.parts = ceil_div(classes, params.part_length);
    params.stages = kMaxPasses;
  } else {
    params.part_length = classes;
  }
  return params;
}

Params
lattice_rows(int64_t rows, int frames, int states, int width, bool has_cells) {
  const int64_t classes = int64_t(frames) * (has_cells ? states : 1) * width;
  Params params = split_rows(rows, 0, 1);
  params.classes = classes;
  // The CPU shares out its work by this.
  params.part_length =
      std::min(int64_t(frames) * states * kWorkPerState, kLongestPart);
  params.frames = frames;
  params.states = states;
  params.width = width;
  // As metal/lattices/ uses them.
  params.steps = frames + (has_cells ? states : 4);
  params.planes = has_cells ? 4 + width : 5;
  params.plane_stride =
      ceil_div(states, kLargestPack) * kLargestPack + 2 * kPlaneMargin;
  return params;
}

Grid choose_grid(Params& params, int thread_limit) {
  const int limit = std::min(thread_limit, 1024) / kSimdSize * kSimdSize;
  const int wanted =
      std::bit_ceil<unsigned>(ceil_div(params.part_length, kClassesPerThread));
  params.team_size = std::min(wanted > kLargeTeam ? wanted / 2 : wanted, limit);
  // Teams within a simdgroup need no barrier, so they can share a threadgroup.
  params.teams_per_group = params.team_size <= kSimdSize
      ? std::min(kSmallTeamsThreads, limit) / params.team_size
      : 1;
  if (params.states > 0) { // A lattice's team needs a barrier of its own.
    const int packs =
        std::bit_ceil<unsigned>(ceil_div(params.states, kGpuPack));
    params.team_size = std::clamp(packs, kSimdSize, limit);
    params.teams_per_group = 1;
  }
  const int64_t groups =
      ceil_div(params.rows * params.parts, params.teams_per_group);
  const int height = ceil_div(groups, kMaxGridWidth);
  params.grid_width = ceil_div(groups, height);
  return {params.grid_width, height, params.team_size * params.teams_per_group};
}

} // namespace mlx_losses
