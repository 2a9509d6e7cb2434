#include "tests/emulator/threadgroup.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {
namespace {

constexpr int kSimdSize = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackSize = (64 << 10) + 320; // Odd, to spread over the cache.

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

void require(bool condition, const char* fault) {
  if (!condition) {
    std::fprintf(stderr, "emulator: %s\n", fault);
    std::abort();
  }
}

[[gnu::noinline]] void jump(Context to) {
  __builtin_longjmp(to, 1);
}

// swapcontext would make a system call for each of millions of switches.
[[gnu::noinline]] void switch_context(Context from, Context to) {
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

[[gnu::noinline]] void start(Fiber& fiber) {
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

} // namespace

void run_threadgroup(int threads, unsigned seed, const std::function<void(int)>& body) {
  require(threads > 0 && threads <= kMaxThreads && threads % kSimdSize == 0, "bad threadgroup size");
  kernel = &body;
  std::vector<int> order(threads / kSimdSize);
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand random(seed);
  for (size_t ended = 0; ended == 0;) {
    std::shuffle(order.begin(), order.end(), random);
    for (int simdgroup : order) {
      ended += run_simdgroup(simdgroup * kSimdSize) == Stop::end;
    }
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
