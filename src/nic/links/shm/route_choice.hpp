// Chooses between the ring and process_vm_*, for the requests of a channel that can take either.
//
// Through the ring both cores copy and there is no system call, which wins if the peer has a core to spare and shares a
// cache with ours. Only timing can tell, and a hypervisor can change the answer at any moment. So the ring has an
// account. It earns what each of its requests would have cost the other way, and pays for the time that it takes. While
// it is out of credit it is not used, and saves up for its next trial.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nic/base/system.hpp"

namespace anyverbs::nic::shm {

class RouteChoice {
public:
    [[nodiscard]] bool prefers_ring() const noexcept { return ring_is_open_ && sample_left_ <= 0; }
    [[nodiscard]] bool is_timing() const noexcept { return outstanding_ != 0; }

    // For long sends. Behind others that go by reference, a deeper backlog would make the ring look quicker than it is.
    [[nodiscard]] bool ring_is_backlogged() const noexcept { return in_ring_ >= 256 * 1024; }

    // For requests that have a slot. take_time() follows when some have been retired together.
    void on_sent(bool by_ring, std::uint32_t length) noexcept {
        if (outstanding_++ == 0) since_ns_ = rough_ns();
        if (by_ring) {
            in_ring_ += length;
        } else {
            count_direct(weight_of(1, length));
        }
    }
    void on_retired(bool by_ring, std::uint32_t length) noexcept {
        --outstanding_;
        if (by_ring) in_ring_ -= length;
        (by_ring ? ring_retired_ : direct_retired_) += weight_of(1, length);
    }
    void take_time() noexcept;
    // For requests that the requester has carried out itself, since that rough_ns().
    void on_copied(std::size_t requests, std::uint64_t bytes, std::uint64_t start_ns) noexcept;

private:
    // A system call takes about as long as copying 16 KiB does.
    static double weight_of(std::size_t requests, std::uint64_t bytes) noexcept {
        return static_cast<double>(requests * 16 * 1024 + bytes);
    }
    void count_direct(double weight) noexcept;
    void time_direct(double weight, double time_ns) noexcept;
    void time_ring(double weight, double time_ns) noexcept;

    static constexpr double most_credit_ns = 2e6;
    static constexpr double whole_sample = 2 << 20;
    static constexpr double direct_trial =
        3 * whole_sample;  // The first samples find the caches as the ring has left them.

    bool ring_is_open_ = false;
    std::uint32_t outstanding_ = 0;
    std::uint32_t in_ring_ = 0;  // Bytes.
    std::uint64_t since_ns_ = 0;
    double ring_retired_ = 0;
    double direct_retired_ = 0;
    double credit_ns_ = most_credit_ns;  // The first trial also pays for the ring's pages.
    double most_debt_ns_ = 0;            // One loss may be an interruption, and is forgiven.
    double direct_cost_ns_ = 0;          // For each unit of weight. Zero until it has been timed.
    double sample_weight_ = 0;
    double sample_ns_ = 0;
    double sample_left_ = direct_trial;  // The weight that is still to go directly while the ring is open.
    double ring_ns_since_sample_ = 0;
};

}  // namespace anyverbs::nic::shm
