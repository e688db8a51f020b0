// Records traffic for --pcap. All of it needs the control lock.
//
// Within a host there are no packets, so the requester records those that a wire would have carried, both ways.
#pragma once

#include <cstddef>
#include <string>

#include "nic/inspect/capture/file.hpp"
#include "nic/protocol/work.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic {

class QpContext;

class Capture {
public:
    explicit Capture(const std::string& path) : file_(path) {}

    // Hold this from before a route is offered a segment until after on_request(). Otherwise the peer may record its
    // reply first.
    [[nodiscard]] capture::File::Turn take_turn() noexcept { return capture::File::Turn(file_); }
    // A route has taken this segment. If it is `finished`, what it fetched is in its local memory, and no verdict
    // follows.
    void on_request(const QpContext& owner, const Work& work, const Transfer& transfer, SendStatus status) noexcept;
    // `response` holds what an accepted request has fetched, or is null.
    void on_verdict(const QpContext& owner, const Work& work, const Cookie& cookie, Verdict verdict,
                    const std::byte* response) noexcept;
    void on_frame(std::span<const std::byte> frame) noexcept;
    // In the child of a fork.
    void after_fork_child() noexcept { file_.after_fork_child(); }

    [[nodiscard]] capture::File& file() noexcept { return file_; }

private:
    // The messages that a queue pair's responder has completed, which its answers state.
    struct Completed {
        std::uint32_t epoch;
        std::uint32_t messages;
    };

    [[nodiscard]] bool records(const QpContext& owner, const Work& work) const noexcept;
    std::uint32_t& messages_of(const QpContext& owner, const Cookie& cookie) noexcept;

    capture::File file_;
    ZeroedArray<Completed> completed_{max_queue_pairs};
};

}  // namespace anyverbs::nic
