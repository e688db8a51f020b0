#include "soak/model.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace anyverbs::soak {

void violation(const std::string& what) { throw std::runtime_error(what); }

void violation(const Operation& operation, const std::string& what) {
    violation("operation " + std::to_string(operation.index) + " (opcode " + std::to_string(operation.opcode) + ", " +
              std::to_string(operation.length) + " bytes at " + std::to_string(operation.offset) + "): " + what);
}

std::string difference(View found, View expected) {
    if (std::memcmp(found.data(), expected.data(), expected.size()) == 0) return {};
    const auto [is, should_be] = std::ranges::mismatch(found, expected);
    if (should_be == expected.end()) return "the bytes changed while they were being compared";
    return "byte " + std::to_string(is - found.begin()) + " of " + std::to_string(expected.size()) + " is " +
           std::to_string(*is) + ", not " + std::to_string(*should_be);
}

bool is_clear(View bytes) {
    return bytes.empty() || (bytes[0] == 0 && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

Window::Window(const Plan& plan) : bytes_(random_bytes(plan.seed), random_bytes(plan.seed) + plan.window) {
    std::fill_n(bytes_.begin(), Plan::atomic_bytes, 0);
}

void Window::apply(const Operation& operation) {
    std::uint8_t* const place = &bytes_[operation.offset];
    if (operation.is_write()) std::memcpy(place, operation.payload, operation.length);
    if (!operation.is_atomic()) return;
    std::uint64_t word = 0;
    std::memcpy(&word, place, sizeof word);
    if (operation.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        word += operation.operand;
    } else if (word == operation.operand) {
        word = operation.swap;
    }
    std::memcpy(place, &word, sizeof word);
}

void check_window(View found, const Plan& plan, unsigned sender, std::uint32_t certain, std::uint32_t possible) {
    Window model(plan);
    for (std::uint32_t index = 0; index < certain; ++index) model.apply(plan.operation(sender, index));
    std::vector<std::uint8_t> allowed(model.bytes().begin(), model.bytes().end());
    for (std::uint32_t index = certain; index < possible; ++index) {
        const Operation operation = plan.operation(sender, index);
        if (operation.is_send() || operation.is_read()) continue;
        model.apply(operation);
        for (std::uint32_t at = operation.offset; at < operation.offset + operation.length; ++at) {
            if (found[at] == model.bytes()[at]) allowed[at] = found[at];
        }
    }
    if (const std::string wrong = difference(found, allowed); !wrong.empty()) {
        violation("the window, after " + std::to_string(certain) + " to " + std::to_string(possible) +
                  " operations: " + wrong);
    }
}

}  // namespace anyverbs::soak
