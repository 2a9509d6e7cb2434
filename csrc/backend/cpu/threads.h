// The threads that share a launch on the CPU.
#pragma once

#include <cstdint>
#include <functional>

namespace mlx_losses::cpu {

void set_thread_count(int count);

// Calls `work(first, end)` on ranges of at most `grain` that cover 0 to
// `count`. The caller works too, and alone if there is only one range.
void parallel_for(
    std::int64_t count,
    std::int64_t grain,
    const std::function<void(std::int64_t, std::int64_t)>& work);

} // namespace mlx_losses::cpu
