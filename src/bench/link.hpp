// One side of a trial: its queue pair and buffers, and the loops that are timed.
#pragma once

#include <anyverbs/verbs/queue_pair.hpp>
#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <string>

#include "bench/buffers.hpp"
#include "bench/line.hpp"
#include "bench/trial.hpp"

namespace anyverbs::bench {

using Clock = std::chrono::steady_clock;

// SRD on EFA, which has no RC.
Transport transport_of(const Device& device);
// Why the device cannot do it, or "".
std::string obstacle(const Device& device, Operation operation, std::uint32_t size);

// The target calls serve() with the same count whenever the initiator calls stream() or ping().
class Link {
public:
    enum class Role : std::uint8_t { initiator, target };

    // Returns when the other side is ready too.
    Link(const ProtectionDomain& domain, const Trial& trial, Role role, Line& line);

    // Enough messages to touch every page of the buffers.
    [[nodiscard]] std::uint64_t warm_up_count() const;

    void stream(std::uint64_t count);
    // Notes the nanoseconds that each message took.
    void ping(std::span<float> latencies);
    void serve(std::uint64_t count);

    // After `count` messages in all, throws unless every buffer that got one holds the right bytes.
    void verify(std::uint64_t count) const;

private:
    void transfer(bool needs_completion);
    void post(Work& work, std::uint32_t offset, bool needs_completion);
    void await_message();
    template <class Condition>
    void await(const Condition& condition);
    void replenish();
    bool poll();
    void consume(std::uint32_t offset) const;
    void watch();

    const Trial trial_;
    Line& line_;
    const bool is_srd_;
    const bool gets_data_;
    // Whether a message makes a completion where it arrives. Otherwise a ping is noticed by its last byte.
    const bool is_announced_;
    const std::uint32_t window_;  // Requests in flight.
    // In a stream, an empty send from the target makes room for a quarter of these.
    const std::uint32_t receive_depth_;

    Tour sources_;
    Tour destinations_;
    Buffers out_;
    Buffers in_;
    Tour arrivals_;
    std::uint64_t checksum_;

    CompletionQueue completions_;
    AddressHandle peer_;
    QueuePair pair_;
    RemoteBuffer remote_;

    std::uint64_t posted_ = 0;
    std::uint64_t signalled_ = 0;
    std::uint64_t completed_ = 0;
    std::uint64_t received_ = 0;
    std::uint64_t awaited_ = 0;
    std::uint64_t receives_posted_ = 0;
    std::array<Completion, 16> polled_{};

    std::uint32_t idle_polls_ = 0;
    std::uint32_t idle_watches_ = 0;
    Clock::time_point next_watch_;
};

}  // namespace anyverbs::bench
