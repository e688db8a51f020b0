// Writes and atomics that were carried out, but whose bytes the GpuCopier was too late to land. Their requesters are
// told to try again, and the second try must only wait: neither may take effect twice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "nic/memory/gpu_copier.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic {

// For any worker. It takes no other lock while it holds its own.
class Unlanded {
public:
    struct Effect {
        GpuCopier::Ticket ticket;
        std::uint64_t fetched;
    };
    // A request, its payload, and the epoch of its target. Any two that have all this alike can stand for each other.
    struct Arrival {
        const Request& request;
        const std::byte* bytes;
        std::uint32_t epoch;
    };

    // False if there is no memory.
    bool keep(const Arrival& arrival, Effect effect) noexcept;
    std::optional<Effect> take(const Arrival& arrival) noexcept;
    void after_fork_child() noexcept;

private:
    struct Kept {
        std::uint64_t digest;
        Effect effect;
        std::uint64_t since_ns;
    };

    std::mutex mutex_;
    std::vector<Kept> kept_;
};

}  // namespace anyverbs::nic
