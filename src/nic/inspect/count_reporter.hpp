// Writes the line of --counters, or has the collector of the run write it. Needs all workers.
#pragma once

#include <cstdint>
#include <vector>

#include "nic/base/descriptor.hpp"
#include "settings/collection.hpp"

namespace anyverbs::nic {

class Core;

class CountReporter {
public:
    explicit CountReporter(Core& core) : core_(core) {}

    // Hands the collectors the file that the counts now lie in, so that they need nothing more of this process.
    void on_start() noexcept;
    // For the counts since the last call.
    void report() noexcept;
    void after_fork_child() noexcept;

    // The collector that adds up this process's ports, or zero.
    [[nodiscard]] std::uint64_t keeper_of_ports() const noexcept { return keeper_of_ports_; }

private:
    struct Connection {
        std::uint64_t id;
        Descriptor socket;
        bool writes_line;
    };

    void connect();
    [[nodiscard]] Descriptor open_output() const;
    [[nodiscard]] settings::CollectorMessage message(settings::CollectorMessage::Kind kind) const noexcept;

    Core& core_;
    std::vector<settings::CollectorName> collectors_ = settings::collectors_in_environment();
    std::vector<Connection> connections_;
    std::uint64_t keeper_of_ports_ = 0;
    bool has_reported_ = false;
};

// False if nothing has come by that time. It is no cancellation point.
bool await_message(const Descriptor& socket, std::uint64_t deadline_ns) noexcept;

}  // namespace anyverbs::nic
