// Turns return addresses into functions, files and lines.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "nic/inspect/check/stacks.hpp"

namespace anyverbs::nic::check {

// What is not known is empty, or zero.
struct Frame {
    std::string function;
    std::string file;
    int line;
    std::string module;
    std::uintptr_t offset;  // As addr2line wants it.
    bool is_in_program;     // And not in a shared library.
};

// From the program's call of ours to main(), with a frame for each inlined function. One thread at a time.
std::vector<Frame> symbolise(const Stack& stack);

}  // namespace anyverbs::nic::check
