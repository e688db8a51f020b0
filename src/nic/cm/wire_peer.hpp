// The other end of one connection on the wire. It makes the datagrams of QP 1 into the reliable stream that an id
// expects: it sends a message until it is answered, and answers a duplicate as it answered the first.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/cm/mad.hpp"
#include "nic/cm/transport.hpp"
#include "nic/cm/wire_agent.hpp"
#include "nic/links/roce/medium.hpp"

namespace anyverbs::nic::cm {

class WirePeer final : public Peer, public std::enable_shared_from_this<WirePeer> {
public:
    // `number` is what the connection is called on the wire.
    WirePeer(WireAgent& agent, Receiver& receiver, std::uint32_t number, const ibv_gid& host);

    void send(const Message& message) noexcept override;
    void catch_up() override;

    // The first request, or anything that comes after it.
    void take(const roce::Addresses& ends, const Mad& mad);
    // For a process that is ending.
    void disconnect() noexcept;
    // As if the other end had disconnected.
    void lose();
    // Sends nothing more.
    void abandon() noexcept { resend_.cancel(); }

    [[nodiscard]] const ibv_gid& host() const noexcept { return ends_.remote; }
    [[nodiscard]] const roce::Addresses& ends() const noexcept { return ends_; }
    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] std::uint32_t remote_number() const noexcept { return remote_number_; }
    [[nodiscard]] std::uint64_t birth_ns() const noexcept { return birth_ns_; }
    [[nodiscard]] bool is_finished() const noexcept { return stage_ == Stage::finished; }
    [[nodiscard]] bool can_be_probed() const noexcept { return stage_ == Stage::established && is_like_us_; }
    [[nodiscard]] bool is_half_open() const noexcept { return is_passive_ && stage_ < Stage::established; }
    [[nodiscard]] bool awaits_answer() const noexcept { return resend_.running(); }

    std::uint32_t idle_sweeps = 0;
    std::uint32_t unanswered_probes = 0;

private:
    enum class Stage : std::uint8_t { fresh, requested, replied, established, finished };

    void send_mad(const Message& message, bool until_answered) noexcept;
    void take_request(const roce::Addresses& ends, const Mad& mad);
    void hand_over(Message message);
    void repeat_answer(Mad::About about) const noexcept;
    void answer_disconnect() noexcept;
    void on_timer();

    WireAgent& agent_;
    Receiver& receiver_;
    const std::uint32_t number_;
    std::uint32_t id_number_ = 0;  // What our id calls itself.
    std::uint32_t remote_number_ = 0;
    roce::Addresses ends_;
    Stage stage_ = Stage::fresh;
    const std::uint64_t birth_ns_ = now_ns();
    bool is_passive_ = false;
    bool is_like_us_ = false;    // The other end is a software NIC too.
    bool has_answered_ = false;  // `last_` answers the peer's latest message.
    bool was_put_off_ = false;   // Once for each message, or the wait could have no end.
    unsigned misses_ = 0;
    std::optional<std::uint64_t> unanswered_disconnect_;  // The transaction of a DREQ that our id has yet to answer.
    Mad last_{};
    Timer resend_;
    std::uint64_t interval_ns_ = 0;
    std::uint64_t give_up_ns_ = 0;
    std::uint64_t last_try_ns_ = 0;
};

}  // namespace anyverbs::nic::cm
