// Makes the heap run out, by standing in for malloc and its kin. The sanitizers stand in for them themselves.
#pragma once

#include <functional>

namespace anyverbs::test {

// Runs `body` with only so many allocations left to the calling thread.
void with_allocations(long allowed, const std::function<void()>& body);

}  // namespace anyverbs::test
