#include "tests/support/emulator/threadgroup.h"

#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "tests/support/emulator/dispatch.h"

// This file is never instrumented. Under TSan, it is told of a fiber for each
// simdgroup, and that only barriers order them.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

// A caller must not assume that any register survives a switch of fibers.
#define OPAQUE [[gnu::noinline, gnu::noipa]]

namespace emulator {
namespace {

constexpr int kSimdSize = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackSize =
    (64 << 10) + 320; // Odd, to spread over the cache.

using Context = void* [5];

enum class Stop { shuffle, barrier, end };

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  Stop stop;
  int mask;
  float offered;
  float received;
};

Fiber fibers[kMaxThreads];
int running;
Context scheduler;
const std::function<void(int)>* kernel;

OPAQUE void jump(Context to) {
  __builtin_longjmp(to, 1);
}

// swapcontext would make a system call for each of millions of switches.
OPAQUE void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) {
    jump(to);
  }
}

void pause(Stop stop) {
  fibers[running].stop = stop;
  switch_context(fibers[running].context, scheduler);
}

// A fiber serves one thread of every threadgroup.
void fiber_main() {
  for (;;) {
    (*kernel)(running);
    pause(Stop::end);
  }
}

OPAQUE void start(Fiber& fiber) {
  fiber.stack.reset(new char[kStackSize]);
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {fiber.stack.get(), 0, kStackSize};
  makecontext(&entry, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) {
    setcontext(&entry);
  }
}

void resume(int number) {
  Fiber& fiber = fibers[running = number];
  if (fiber.stack) {
    switch_context(scheduler, fiber.context);
  } else {
    start(fiber);
  }
}

Stop run_simdgroup(int first) {
  Fiber* lanes = fibers + first;
  for (;;) {
    for (int lane = 0; lane < kSimdSize; ++lane) {
      resume(first + lane);
      require(lanes[lane].stop == lanes[0].stop, "a simdgroup's lanes diverge");
    }
    if (lanes[0].stop != Stop::shuffle) {
      return lanes[0].stop;
    }
    for (int lane = 0; lane < kSimdSize; ++lane) {
      require(lanes[lane].mask == lanes[0].mask, "lanes shuffle differently");
      lanes[lane].received = lanes[lane ^ lanes[0].mask].offered;
    }
  }
}

char released, arrived; // TSan knows the two sides of a barrier by address.

Stop run_simdgroup_in_sight_of_tsan(int simdgroup) {
  constexpr unsigned kWithoutOrdering = 1;
  static void* const host = __tsan_get_current_fiber();
  static void* tsan_fibers[kMaxThreads / kSimdSize];
  void*& fiber = tsan_fibers[simdgroup];
  fiber = fiber ? fiber : __tsan_create_fiber(0);
  __tsan_switch_to_fiber(fiber, kWithoutOrdering);
  __tsan_acquire(&released);
  const Stop stop = run_simdgroup(simdgroup * kSimdSize);
  __tsan_release(&arrived);
  __tsan_switch_to_fiber(host, kWithoutOrdering);
  return stop;
}

// Returns how many simdgroups ended rather than reached a barrier.
size_t run_to_barrier(const std::vector<int>& order) {
  const bool watched = __tsan_release;
  size_t ended = 0;
  if (watched) {
    __tsan_release(&released);
  }
  for (int simdgroup : order) {
    const Stop stop = watched ? run_simdgroup_in_sight_of_tsan(simdgroup)
                              : run_simdgroup(simdgroup * kSimdSize);
    ended += stop == Stop::end;
  }
  if (watched) {
    __tsan_acquire(&arrived);
  }
  return ended;
}

} // namespace

void run_threadgroup(
    int threads,
    unsigned seed,
    const std::function<void(int)>& body) {
  require(
      threads > 0 && threads <= kMaxThreads && threads % kSimdSize == 0,
      "bad threadgroup size");
  kernel = &body;
  std::vector<int> order(threads / kSimdSize);
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand random(seed);
  for (size_t ended = 0; ended == 0;) {
    std::shuffle(order.begin(), order.end(), random);
    ended = run_to_barrier(order);
    require(ended == 0 || ended == order.size(), "a simdgroup skips a barrier");
  }
}

float shuffle_xor(float value, int mask) {
  require(mask < kSimdSize, "a shuffle leaves its simdgroup");
  Fiber& self = fibers[running];
  self.offered = value;
  self.mask = mask;
  pause(Stop::shuffle);
  return self.received;
}

void barrier() {
  pause(Stop::barrier);
}

} // namespace emulator
