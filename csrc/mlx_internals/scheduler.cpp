#include "csrc/mlx_internals/scheduler.h"

#include <climits>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/scheduler.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mlx_losses {
namespace {

constexpr int kClaimedTasks = kMostActiveTasks + 1;

// Wakes MLX if it is waiting for a task.
//
// From 0.32.5 on, MLX waits on its count of tasks with `std::atomic::wait`, and
// the matching `notify_all` is inline, so our compiler builds it. The two meet
// in a table that is private to one build of libstdc++, which Clang and GCC 16
// do not share. But every libstdc++ sleeps in a futex on the count itself. On a
// Mac, the build insists on MLX's libc++ instead.
//
// Assumes (MLX 0.32.5; test: test_the_scheduler_starts_with_its_count) that the
// count is the scheduler's first member.
void wake_scheduler() {
#ifdef __linux__
  for (int wake : {FUTEX_WAKE, FUTEX_WAKE_PRIVATE}) {
    syscall(SYS_futex, &mx::scheduler::scheduler(), wake, INT_MAX);
  }
#endif
}

} // namespace

void hold_until_done(
    mx::Stream stream,
    std::span<const mx::array> written,
    Notifier* when_done) {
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

void enqueue_on_cpu(mx::Stream stream, std::function<void()> task) {
  // This throws for another thread's stream, before anything is queued there.
  mx::cpu::get_command_encoder(stream);
  mx::scheduler::enqueue(stream, std::move(task));
}

} // namespace mlx_losses
