#include "csrc/scheduler.h"

#include <climits>

#include "csrc/launch.h"
#include "mlx/scheduler.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mlx_losses {
namespace {

constexpr int kClaimedTasks = kMostActiveTasks + 1;

// From 0.32.5 on, MLX waits on its count of tasks with `std::atomic::wait`, and
// the matching `notify_all` is inline, so our compiler builds it. The two meet
// in a table that is private to one build of libstdc++, which Clang and GCC 16
// do not share. Every libstdc++ sleeps in a futex on the count itself, which is
// the scheduler's first member. On a Mac, the build insists on MLX's libc++.
void wake_scheduler() {
#ifdef __linux__
  for (int wake : {FUTEX_WAKE, FUTEX_WAKE_PRIVATE}) {
    syscall(SYS_futex, &mx::scheduler::scheduler(), wake, INT_MAX);
  }
#endif
}

} // namespace

void hold_until_done(mx::Stream stream, std::span<const mx::array> written) {
  // Shared, since a back end may copy its task and keep it after it has run.
  auto buffers = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (const mx::array& array : written) {
    buffers->push_back(array.data_shared_ptr());
  }
  when_done(stream, [stream, buffers] {
    // First, or MLX would copy a running sum instead of updating it.
    buffers->clear();
    for (int i = 0; i < kClaimedTasks; ++i) {
      mx::scheduler::notify_task_completion(stream);
    }
    wake_scheduler();
  });
  // Last, since `when_done` may throw, and tasks that never end would stall
  // every later evaluation.
  for (int i = 0; i < kClaimedTasks; ++i) {
    mx::scheduler::notify_new_task(stream);
  }
}

} // namespace mlx_losses
