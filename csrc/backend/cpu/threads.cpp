#include "csrc/backend/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "mlx/threadpool.h"

namespace mlx_losses::cpu {
namespace {

std::atomic<int> thread_count = 1;

// Threads that are started on demand.
class Helpers {
 public:
  std::future<void> start(int number, const std::function<void()>& task) {
    std::lock_guard lock(mutex_);
    if (number > size_) {
      pool_.resize(size_ = number);
    }
    return pool_.enqueue(task);
  }

 private:
  std::mutex mutex_;
  ThreadPool pool_{0};
  int size_ = 0;
};

// Never destroyed: MLX's streams may still be running kernels while the process
// exits. A forked child has none of its parent's threads, so it starts anew.
Helpers* helpers = [] {
  pthread_atfork(nullptr, nullptr, [] { helpers = new Helpers; });
  return new Helpers;
}();

} // namespace

void set_thread_count(int count) {
  thread_count = count;
}

void parallel_for(
    std::int64_t count,
    std::int64_t grain,
    const std::function<void(std::int64_t, std::int64_t)>& work) {
  // Ranges are claimed one by one, since cores differ in speed.
  std::atomic<std::int64_t> next = 0;
  const std::function<void()> claim_ranges = [&] {
    for (std::int64_t first; (first = next.fetch_add(grain)) < count;) {
      work(first, std::min(first + grain, count));
    }
  };
  std::vector<std::future<void>> started;
  for (int i = 1; i < thread_count && i * grain < count; ++i) {
    started.push_back(helpers->start(i, claim_ranges));
  }
  claim_ranges();
  for (auto& helper : started) {
    helper.wait();
  }
}

} // namespace mlx_losses::cpu
