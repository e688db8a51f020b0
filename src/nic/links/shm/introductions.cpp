#include "nic/links/shm/introductions.hpp"

#include <algorithm>
#include <cerrno>

#include "nic/base/explain.hpp"

namespace anyverbs::nic::shm {
namespace {

constexpr std::uint64_t first_pause_ns = 1'000'000;
constexpr std::uint32_t most_doublings = 5;
constexpr std::uint32_t failures_worth_telling = 300;  // Ten seconds.

}  // namespace

void Introductions::make(Introduction& introduction, const Message& message) noexcept {
    introduction.message = message;
    if (waiting_.empty() && send(introduction)) return;
    waiting_.push_back(introduction);
    if (!retry_.running()) retry_.start(first_pause_ns);
}

// A peer that has just gone takes everything: its watch is about to report it.
bool Introductions::send(const Introduction& introduction) const noexcept {
    return introduction.peer.send(introduction.message, {file_.get()}) || errno == EPIPE || errno == ECONNRESET;
}

void Introductions::retry() noexcept {
    ++failures_;
    while (!waiting_.empty() && send(*waiting_.first())) {
        failures_ = 0;
        if (const Introduction& sent = *waiting_.pop_front(); sent.on_sent) sent.on_sent();
    }
    if (waiting_.empty()) return;
    if (failures_ >= failures_worth_telling) {
        complain(
            "a peer cannot be greeted: this user has as many descriptors in flight as `ulimit -n` allows. Continue any "
            "stopped process, or raise the limit");
    }
    retry_.start(first_pause_ns << std::min(failures_, most_doublings));
}

}  // namespace anyverbs::nic::shm
