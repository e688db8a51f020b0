#include "nic/inspect/check/callers.hpp"

#include <unistd.h>

#include <algorithm>
#include <string_view>

#include "nic/base/refusal.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::nic::check {
namespace {

using settings::has;

std::string last_part(const std::string& path) { return path.substr(path.rfind('/') + 1); }

bool is_plumbing(const Frame& frame) noexcept {
    const std::string_view function = frame.function;
    return function.substr(std::min(function.find_first_not_of('_'), function.size())).starts_with("ibv_") ||
           has(frame.file, "include/infiniband/") || has(frame.file, "include/rdma/") || has(frame.module, "/libc.so");
}

bool is_in_our_api(const Frame& frame) noexcept {
    return has(frame.module, "/anyverbs/_native.") || has(frame.module, "/libanyverbs.so");
}

}  // namespace

const Frame* caller_in(std::span<const Frame> frames) noexcept {
    const auto found = std::ranges::find_if_not(frames, is_plumbing);
    return found != frames.end() ? &*found : nullptr;
}

std::string place_of(const Frame& frame) {
    return frame.file.empty() ? fmt::format("{}+{:#x}", frame.module, frame.offset)
                              : fmt::format("{}:{}", frame.file, frame.line);
}

// All of the main thread's traces have main() in them. An offset in our own API would change with each release.
std::string name_of(const Frame& frame) {
    if (frame.function.empty() && is_in_our_api(frame)) return last_part(frame.module);
    return frame.function.empty() || frame.function == "main" ? last_part(place_of(frame)) : frame.function;
}

// Our APIs make the calls that their user asks for, wherever they were built.
bool is_users(const Frame& frame) {
    if (is_in_our_api(frame)) return true;
    if (!frame.file.empty() && access(frame.file.c_str(), F_OK) == 0) return true;
    return frame.is_in_program && !frame.module.starts_with("/usr/bin/") && !frame.module.starts_with("/usr/sbin/");
}

bool is_suppressed(std::span<const settings::Suppression> suppressions, settings::FindingKind kind,
                   std::span<const Frame> frames) {
    return std::ranges::any_of(suppressions, [&](const settings::Suppression& line) {
        const auto matches_path = [&](const std::string& path) {
            return line.matches(path) || line.matches(last_part(path));
        };
        const auto matches = [&](const Frame& frame) {
            return line.matches(frame.function) || matches_path(frame.file) || matches_path(frame.module) ||
                   matches_path(place_of(frame));
        };
        return (line.kinds & bit_of(kind)) != 0 && (line.matches("") || std::ranges::any_of(frames, matches));
    });
}

}  // namespace anyverbs::nic::check
