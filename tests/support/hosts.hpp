// A suite normally runs on one host. Given a second, it puts the two sides of each test on either end of a wire:
//
//   TEST_HOSTS="OWN_NAMESPACE OWN_ADDRESS OTHER_NAMESPACE OTHER_ADDRESS"
//
// A namespace is a path such as /proc/PID/ns/net, which the suite must have the right to enter, or the name of a
// simulated host. A child inherits the addresses of a NIC that its parent has looked at, so run each test in a process
// of its own, and fork first.
#pragma once

#include <infiniband/verbs.h>

#include <string>

namespace anyverbs::test {

bool has_two_hosts();
bool has_simulated_hosts();

// The rest need two hosts, and are relative to the calling process.
const std::string& own_address();
const std::string& other_address();
void move_to_other_host();

// Runs a shell command, such as `ip`, which must succeed.
void administer(const std::string& command);

// While it lives, the kernel knows a link address for a host that is not there, so a queue pair can connect to that.
class FormerNeighbour {
public:
    explicit FormerNeighbour(const ibv_gid& host);
    FormerNeighbour(const FormerNeighbour&) = delete;
    FormerNeighbour& operator=(const FormerNeighbour&) = delete;
    ~FormerNeighbour();

private:
    std::string entry_;
};

}  // namespace anyverbs::test
