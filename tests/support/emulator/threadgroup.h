// Runs one Metal threadgroup on the host, with a fiber for each thread.
#pragma once

#include <functional>

namespace emulator {

// Each simdgroup runs as far as it can before the next one starts, in an order
// drawn from `seed`. That is the schedule most likely to expose a missing
// barrier. Threads that disagree about a shuffle or a barrier end the process.
void run_threadgroup(
    int threads,
    unsigned seed,
    const std::function<void(int)>& body);

// For the running thread.
float shuffle_xor(float value, int mask);
void barrier();

} // namespace emulator
