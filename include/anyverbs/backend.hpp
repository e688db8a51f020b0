// Which verbs libraries serve this process: the system's rdma-core, or the software NIC.
#pragma once

#include <string>
#include <string_view>

namespace anyverbs {

enum class Backend {
    automatic,  // Hardware if the system's rdma-core lists a device, otherwise software.
    hardware,   // The system's rdma-core, whatever its devices are.
    software,   // The software NIC, with its first device as the default.
    generic,    // The software NIC, with the device of this profile as the default.
    mlx5,
    efa,
};

std::string to_string(Backend backend);

// Demands a backend, in place of the variable ANYVERBS_BACKEND. Throws ENODEV if it cannot be had, and EBUSY for a
// change between hardware and software while any object is open.
void use(Backend backend);
// The same by name, in any letter case.
void use(std::string_view backend);

// What is in use: `hardware`, `software`, or the profile that was demanded. Loads it if nothing has yet.
Backend backend();

// Moves this process to another fabric of the software NIC; only processes of one fabric reach each other. Throws
// EBUSY while it has queue pairs, shared receive queues or ids, and EOPNOTSUPP on hardware.
void join_fabric(std::string_view name);

// The version of this library, such as "0.1.0".
const char* version() noexcept;

namespace detail {

void* find_function(const char* name);

}  // namespace detail

// An exported function of the libibverbs, librdmacm, libmlx5 or libefa in use, to call on raw handles:
//     verbs_function<decltype(ibv_query_qp)>("ibv_query_qp")(queue_pair.raw(), &attributes, mask, &initial);
// Throws EOPNOTSUPP if there is none.
template <class Function>
Function* verbs_function(const char* name) {
    return reinterpret_cast<Function*>(detail::find_function(name));
}

}  // namespace anyverbs
