// What the software NIC offers beyond the verbs ABI, to our own API alone. Look these up through the handle of its
// libibverbs.so.1: no other library has them.
#pragma once

#include <cstdint>

namespace anyverbs::settings {

struct Topology;

// The descriptors stay the library's. Each write to the bell tells of a change.
struct HeldTopology {
    Topology* topology;
    int door;
    int bell;
};

}  // namespace anyverbs::settings

extern "C" {

// The cause of the calling thread's last refused call, or "". Reading it clears it. Valid until that thread's next
// call.
[[gnu::visibility("default")]] const char* anyverbs_last_cause() noexcept;

// The same for a request that has failed on that queue pair, if it is among the last 64 to be explained. With no
// `wr_id`, the latest explanation about the queue pair.
[[gnu::visibility("default")]] const char* anyverbs_work_cause(std::uint32_t qp_num,
                                                               const std::uint64_t* wr_id) noexcept;

// Makes the devices any_0, mlx5_0 and efa_0, unless ANYVERBS_NIC chooses. EBUSY if devices have been listed already.
[[gnu::visibility("default")]] int anyverbs_offer_all_profiles() noexcept;

// Moves this process to another fabric. Returns 0, EINVAL for a bad name, or EBUSY while the process has queue pairs,
// shared receive queues or connection manager ids.
[[gnu::visibility("default")]] int anyverbs_join_fabric(const char* name) noexcept;

// One rule of --fault, for this process. These return 0, EINVAL for a bad rule or id, or ENOMEM for too many rules.
[[gnu::visibility("default")]] int anyverbs_add_fault(const char* rule, std::uint32_t* id) noexcept;
[[gnu::visibility("default")]] int anyverbs_remove_fault(std::uint32_t id) noexcept;
[[gnu::visibility("default")]] int anyverbs_count_fault(std::uint32_t id, std::uint64_t* times_fired) noexcept;

// For the command, which holds a fabric's topology without being a NIC. The first returns 0, ENOENT if there is none
// and it is not to be made, or ETIMEDOUT if no holder answers. The second must be called whenever the door is readable.
[[gnu::visibility("default")]] int anyverbs_hold_topology(const char* fabric, bool create,
                                                          anyverbs::settings::HeldTopology* result) noexcept;
[[gnu::visibility("default")]] int anyverbs_hand_over_topology() noexcept;
}
