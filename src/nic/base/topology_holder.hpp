// How a fabric's Topology lives with no daemon and no file: all who hold it listen on one socket, the door, and any of
// them hands it to a newcomer.
#pragma once

#include <cstdint>
#include <string_view>

#include "nic/base/system.hpp"
#include "settings/topology.hpp"

namespace anyverbs::nic {

class TopologyHolder {
public:
    enum class Outcome : std::uint8_t { held, none, no_answer };

    // Gets it from a holder, or with `create` makes it if there is none. After no_answer, the next call goes on with
    // the same question, and does not wait.
    Outcome obtain(std::string_view fabric, bool create, std::uint64_t patience_ns);
    // Unless it has file(), takes that alone from the listener at the other end, which may be at a breakpoint.
    void borrow_file(const Descriptor& socket);
    // The same from the process that made the door, after no_answer.
    void borrow_file() { borrow_file(question_); }
    // Answers those who are at the door.
    void hand_over() const;
    // For a process that cannot answer. It can still read the topology, and ring.
    void leave_door() noexcept;
    // Tells all who watch the bell that the rules have changed.
    void ring() const noexcept;

    [[nodiscard]] settings::Topology* topology() const noexcept { return memory_.as<settings::Topology>(); }
    [[nodiscard]] const Descriptor& file() const noexcept { return file_; }
    [[nodiscard]] const Descriptor& door() const noexcept { return door_; }
    // Nobody reads it, so it must be watched for edges.
    [[nodiscard]] const Descriptor& bell() const noexcept { return bell_; }

private:
    bool take_answer();

    Descriptor file_;
    Descriptor door_;
    Descriptor bell_;
    Descriptor question_;
    Mapping memory_;
};

}  // namespace anyverbs::nic
