// A suite normally runs on one host. Given a second, it puts the two sides of each test on either end of a wire:
//
//   TEST_HOSTS="OWN_NAMESPACE OWN_ADDRESS OTHER_NAMESPACE OTHER_ADDRESS"
//
// A namespace is a path such as /proc/PID/ns/net, which the suite must have the right to enter. A child
// inherits the addresses of a NIC that its parent has looked at, so run each test in a process of its own, and fork
// first.
#pragma once

#include <string>

namespace anyverbs::test {

bool has_two_hosts();

// The rest need two hosts, and are relative to the calling process.
const std::string& own_address();
const std::string& other_address();
void move_to_other_host();

}  // namespace anyverbs::test
