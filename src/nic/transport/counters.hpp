// Where this process keeps the counts of what it has sent and received.
#pragma once

#include <cstdint>
#include <optional>

#include "nic/base/system.hpp"
#include "nic/protocol/request.hpp"
#include "settings/count_record.hpp"

namespace anyverbs::nic {

// Each worker has its own.
using Counters = settings::Counts;

// Whether a segment ends a request that counts as served. One that takes a receive counts as that instead.
inline bool counts_as_served(const Request& request) noexcept { return request.is_last() && !request.needs_receive(); }

inline void count_served(settings::Served& served, const Request& request) noexcept {
    (fetches(request.operation) ? served.read : served.written).add(request.total, request.mtu);
}

// The workers' counters keep their address, whether a shared file lies behind it or not. Needs all workers.
class CounterMemory {
public:
    // While it exists, the counters lie in the file.
    class Sharing {
    public:
        // The file has room for settings::AllWorkers at `offset`, and the visitors at `visitors_offset`.
        struct Place {
            const Descriptor* file;
            std::uint64_t offset;
            std::uint64_t visitors_offset;
            const settings::Visitors* visitors;
        };

        Sharing(CounterMemory& memory, const Place& place) noexcept : memory_(memory) { memory.move_to(place); }
        Sharing(const Sharing&) = delete;
        Sharing& operator=(const Sharing&) = delete;
        ~Sharing() { memory_.move_to(std::nullopt); }

    private:
        CounterMemory& memory_;
    };

    [[nodiscard]] Counters& of_worker(std::size_t index) const noexcept { return workers()[index]; }
    // Empty while nothing is shared.
    [[nodiscard]] const std::optional<Sharing::Place>& place() const noexcept { return place_; }
    // What the present file holds.
    [[nodiscard]] Counters shared() const noexcept;
    // Since the last clear().
    [[nodiscard]] Counters sum() const noexcept;
    void clear() noexcept;

private:
    [[nodiscard]] settings::AllWorkers& workers() const noexcept { return *memory_.as<settings::AllWorkers>(); }
    void move_to(const std::optional<Sharing::Place>& place) noexcept;

    Mapping memory_{sizeof(settings::AllWorkers)};
    std::optional<Sharing::Place> place_;
    Counters difference_{};  // From shared() to sum(). Others write and read the file, so it is never cleared.
};

}  // namespace anyverbs::nic
