// One queue pair of a connection, RC or SRD, with its completion queue and its receives.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "anyverbs/verbs/cm.hpp"
#include "api/connection/protocol.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {

// The top byte of a request's id.
enum class Purpose : std::uint8_t { receive, message, control, goodbye, chunk, probe };

inline std::uint64_t tag(Purpose purpose, std::uint32_t value = 0) {
    return static_cast<std::uint64_t>(purpose) << 56U | value;
}
inline Purpose purpose_of(const Completion& completion) { return static_cast<Purpose>(completion.id() >> 56U); }
inline std::uint32_t value_of(const Completion& completion) { return static_cast<std::uint32_t>(completion.id()); }

// New registered memory, which is not cleared.
MemoryRegion make_slots(const ProtectionDomain& domain, std::size_t count);

// The most that a queue pair may wait for each of its eight tries, as an exponent, to give up within `time`.
std::uint8_t ack_timeout_within(Timeout time);

class Rail {
public:
    static constexpr std::uint32_t send_depth = 256;

    // What the peer needs to join a rail that is made by hand.
    struct Card {
        Address address;
        RemoteBuffer probed;
    };

    // The events of both kinds go to `poller`, with the rail as their tag.
    Rail(cm::Id& id, const Descriptor& poller);
    Rail(const ProtectionDomain& domain, std::uint8_t port, std::uint8_t ack_timeout, const Descriptor& poller);
    Rail(const Rail&) = delete;
    Rail& operator=(const Rail&) = delete;
    ~Rail() { pair_->close(); }  // First, so that the device has let go of the slots.

    [[nodiscard]] Card card() const { return {own_pair_.address(), probed_.remote()}; }
    void join(const Card& peer);

    [[nodiscard]] const DeviceInfo& device() const { return device_.info(); }
    [[nodiscard]] bool keeps_order() const { return !is_srd_; }
    [[nodiscard]] std::uint32_t longest_operation() const { return longest_operation_; }
    [[nodiscard]] std::uint32_t number() const { return number_; }
    [[nodiscard]] std::uint32_t in_flight() const { return in_flight_; }
    // It has refused work or failed some, for a reason that is not the program's.
    [[nodiscard]] bool has_failed() const { return has_failed_; }
    void fail() { has_failed_ = true; }

    // Work gathers, and goes with one doorbell. It counts as in flight at once.
    void stage(const Work& work);
    void ring();
    void send(const Slice& packet, std::uint64_t id);
    // A read that the peer's device answers by itself, and only once the writes before it are in memory.
    void stage_probe();
    // Copies a packet to a slot of the rail's. Call it only if there is one free.
    [[nodiscard]] bool can_send_control() const { return free_controls_ != 0 && in_flight_ < send_depth; }
    void send_control(const protocol::Header& header, Bytes body);

    [[nodiscard]] Bytes received(std::uint32_t slot, std::uint32_t length) const {
        return {memory_.as().data() + slot * protocol::slot_size, length};
    }
    void post_receive(std::uint32_t slot);

    // Gives each completion that is there to `take`, and returns how many.
    template <class Take>
    std::size_t reap(const Take& take) {
        std::array<Completion, 16> batch;
        std::size_t total = 0;
        for (std::size_t count = batch.size(); count == batch.size() && *pair_; total += count) {
            count = poll(batch);
            for (const Completion& completion : std::span(batch).first(count)) take(completion);
        }
        return total;
    }
    // Flushes it. Once it is closed, the device has finished with all memory, and takes nothing more from the peer.
    void stop() noexcept;
    void close() noexcept;
    // When `poller` has named it.
    void take_event();

    std::uint32_t silent_ticks = 0;  // Since its last completion.

private:
    static constexpr std::uint32_t control_slots = 4;

    Rail(Device device, std::uint8_t port, const Descriptor& poller);
    void prepare(const ProtectionDomain& domain);
    std::size_t poll(std::span<Completion> into) noexcept;
    void note_refusal(std::size_t count) noexcept;

    int poller_;
    Device device_;
    bool is_srd_;
    std::uint32_t longest_operation_;
    CompletionChannel channel_;
    CompletionQueue completions_;
    ProtectionDomain domain_;
    Path path_;
    MemoryRegion memory_;  // The slots for receives, then those for control packets, then room for a probe's byte.
    MemoryRegion probed_;
    RemoteBuffer peer_probed_;  // Empty on the connection manager's queue pair.
    AddressHandle peer_;
    QueuePair own_pair_;
    QueuePair* pair_ = &own_pair_;  // Or the id's.
    std::uint32_t number_ = 0;
    std::uint32_t inline_size_ = 0;

    std::vector<Work> staged_;
    std::uint32_t in_flight_ = 0;
    std::uint32_t free_controls_ = (1U << control_slots) - 1;
    bool has_failed_ = false;
};

}  // namespace anyverbs::detail
