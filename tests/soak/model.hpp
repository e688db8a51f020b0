// The reference model of memory: a window's bytes, with the operations of a script carried out on them in order.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "soak/plan.hpp"

namespace anyverbs::soak {

using View = std::span<const std::uint8_t>;

// Ends the worker, and so the run.
[[noreturn]] void violation(const std::string& what);
[[noreturn]] void violation(const Operation& operation, const std::string& what);

// Empty if they are equal.
std::string difference(View found, View expected);
// Buffers are zero between uses, and payloads have no zero, so this finds a copy that ran on.
bool is_clear(View bytes);

class Window {
public:
    explicit Window(const Plan& plan);

    [[nodiscard]] View bytes() const { return bytes_; }
    [[nodiscard]] View under(const Operation& operation) const {
        return bytes().subspan(operation.offset, operation.length);
    }
    void apply(const Operation& operation);

private:
    std::vector<std::uint8_t> bytes_;
};

// Checks a window after the first `certain` operations of that end's script. Those from there up to `possible` were
// interrupted, and any of their bytes may have landed.
void check_window(View found, const Plan& plan, unsigned sender, std::uint32_t certain, std::uint32_t possible);

}  // namespace anyverbs::soak
