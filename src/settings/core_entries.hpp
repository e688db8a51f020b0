// What the software NIC offers beyond the verbs ABI, to our own API alone. Look these up through the handle of its
// libibverbs.so.1: no other library has them.
#pragma once

extern "C" {

// The cause of the calling thread's last refused call, or "". Reading it clears it. Valid until that thread's next
// call.
[[gnu::visibility("default")]] const char* anyverbs_last_cause() noexcept;

// Makes the devices any_0, mlx5_0 and efa_0, unless ANYVERBS_NIC chooses. EBUSY if devices have been listed already.
[[gnu::visibility("default")]] int anyverbs_offer_all_profiles() noexcept;

// Moves this process to another fabric. Returns 0, EINVAL for a bad name, or EBUSY while the process has queue pairs,
// shared receive queues or connection manager ids.
[[gnu::visibility("default")]] int anyverbs_join_fabric(const char* name) noexcept;
}
