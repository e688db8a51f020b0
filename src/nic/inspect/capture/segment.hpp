// A segment of the local link, as packets. A segment may end anywhere, so it has the packets whose last byte it holds.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "nic/inspect/capture/frames.hpp"
#include "nic/protocol/work.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic {
class QpContext;
}

namespace anyverbs::nic::capture {

class Segment {
public:
    Segment(File& file, const QpContext& owner, const Work& work, const Cookie& cookie) noexcept;

    void record_request(const Request& request) noexcept;
    // `response` is what the segment has fetched, or null if that is in place. `messages` counts those accepted.
    void record_acceptance(const std::byte* response, std::uint32_t& messages) noexcept;
    void record_refusal(Verdict verdict, std::uint32_t messages) noexcept;

private:
    [[nodiscard]] roce::Packet request_at(std::uint32_t index) const noexcept;
    [[nodiscard]] roce::Packet answer_at(std::uint32_t index, roce::Kind kind, std::uint32_t messages) const noexcept;
    void record_fetch() noexcept;
    void send(const roce::Packet& packet) noexcept;
    const std::byte* payload(std::uint32_t offset, std::uint32_t length, const std::byte* response) noexcept;

    Frames frames_;
    const QpContext& owner_;
    Work& work_;
    Cookie cookie_;
    std::uint32_t peer_;
    std::uint8_t mtu_;
    bool ends_message_;
    std::uint32_t first_;  // Places of packets in the message.
    std::uint32_t end_;
    std::array<std::byte, std::max<std::size_t>(roce::longest_payload, longest_datagram)> payload_;
};

}  // namespace anyverbs::nic::capture
