// Failures that programs commonly answer by trying again: a port that is taken, or a server that is not there yet.
#pragma once

#include <string_view>

namespace anyverbs::abi::rdmacm {

// Holds the line back as a probe's is, so that a program which gets past the failure prints nothing.
void explain_unless_retried(std::string_view line) noexcept;

}  // namespace anyverbs::abi::rdmacm
