#include "csrc/cpu/threads.h"

#include <algorithm>
#include <atomic>

#include "mlx/threadpool.h"

namespace mlx_losses::cpu {
namespace {

std::atomic<int> thread_count = 1;

// Grows on demand. It is never destroyed: MLX's streams may still be running
// kernels while the process exits.
std::future<void> start_helper(int number, const std::function<void()>& task) {
  static auto& mutex = *new std::mutex;
  static auto& pool = *new ThreadPool(0);
  static int size = 0;
  std::lock_guard lock(mutex);
  if (number > size) {
    pool.resize(size = number);
  }
  return pool.enqueue(task);
}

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
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < thread_count && i * grain < count; ++i) {
    helpers.push_back(start_helper(i, claim_ranges));
  }
  claim_ranges();
  for (auto& helper : helpers) {
    helper.wait();
  }
}

} // namespace mlx_losses::cpu
