// No shortcut can be observed. One random script runs on the fast path, the slow path, each route and each link, and
// all must tell the same story: completions, events, states and bytes.
#pragma once

#include <utility>
#include <vector>

#include "support/memory.hpp"

namespace anyverbs::test {

struct Variant {
    enum class Responder : std::uint8_t { same_host, stopped, same_process, other_host };
    const char* name;
    Responder responder = Responder::same_host;
    Memory memory = Memory::ordinary;
    bool builders = false;
    std::pair<const char*, const char*> setting{};
};

// Compares each with the fast path between two processes, for several seeds.
void expect_the_same(const std::vector<Variant>& variants);

}  // namespace anyverbs::test
