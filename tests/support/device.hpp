// An open device, and ownership of what is made on it.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <ostream>

#include "support/deadline.hpp"
#include "support/memory.hpp"

// GoogleTest finds these beside the types.
void PrintTo(ibv_wc_status status, std::ostream* out);
void PrintTo(ibv_event_type type, std::ostream* out);

#define SKIP_UNLESS(capability) \
    if (!(capability)) GTEST_SKIP() << "the device does not advertise " #capability

namespace anyverbs::test {

// Fails the test if the object cannot be destroyed.
struct Destroy {
    void operator()(ibv_context* context) const;
    void operator()(ibv_pd* pd) const;
    void operator()(ibv_td* td) const;
    void operator()(ibv_mr* mr) const;
    void operator()(ibv_mw* mw) const;
    void operator()(ibv_dm* dm) const;
    void operator()(ibv_comp_channel* channel) const;
    void operator()(ibv_cq* cq) const;
    void operator()(ibv_cq_ex* cq) const;
    void operator()(ibv_qp* qp) const;
    void operator()(ibv_srq* srq) const;
    void operator()(ibv_ah* ah) const;
    void operator()(ibv_xrcd* xrcd) const;
    void operator()(ibv_flow* flow) const;
    void operator()(ibv_counters* counters) const;
    void operator()(ibv_wq* queue) const;
    void operator()(ibv_rwq_ind_table* table) const;
};

template <class T>
using Owned = std::unique_ptr<T, Destroy>;

template <class T>
Owned<T> own(T* created, Here here = Here()) {
    must(created == nullptr ? -1 : 0, here);
    return Owned<T>(created);
}

// The errno of a creation that should fail, or 0 if it did not.
template <class T>
int refusal(T* created) {
    return Owned<T>(created) ? 0 : errno;
}

inline constexpr unsigned remote_access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr unsigned full_access = IBV_ACCESS_LOCAL_WRITE | remote_access;
inline constexpr std::uint8_t port_number = 1;

// Where a queue pair is.
struct Address {
    ibv_gid gid;
    std::uint32_t qp_number;
    std::uint16_t lid;
};

struct Device {
    explicit Device(int index = 0);

    [[nodiscard]] bool ethernet() const { return port.link_layer == IBV_LINK_LAYER_ETHERNET; }
    [[nodiscard]] std::uint32_t mtu() const { return 128U << port.active_mtu; }
    [[nodiscard]] Address address(std::uint32_t qp_number) const { return {gid, qp_number, port.lid}; }
    // With a GRH if `global`, or if the link needs one.
    [[nodiscard]] ibv_ah_attr route_to(const Address& peer, bool global = false) const;
    [[nodiscard]] Owned<ibv_cq> create_cq(int entries, ibv_comp_channel* channel = nullptr) const;
    [[nodiscard]] Owned<ibv_mr> enrol(Bytes bytes, unsigned access = full_access, Here here = Here()) const;

    // Waits for the next asynchronous event and acknowledges it.
    ibv_async_event next_event(Here here = Here()) const;
    [[nodiscard]] bool stays_quiet() const { return !readable_within(a_while, context->async_fd); }

    Owned<ibv_context> context;
    Owned<ibv_pd> pd;
    ibv_port_attr port{};
    int gid_index = 0;  // On Ethernet, the first RoCEv2 GID with an IPv4 address, unless TEST_HOSTS names IPv6.
    ibv_gid gid{};
};

// What the first device advertises. It is closed again on return.
const ibv_device_attr_ex& advertised();
inline const ibv_device_attr& limits() { return advertised().orig_attr; }
inline bool offers(unsigned flags) { return (limits().device_cap_flags & flags) == flags; }

// Memory as a peer names it.
struct Remote {
    std::uint64_t address;
    std::uint32_t key;
    Remote operator+(std::uint64_t offset) const { return {address + offset, key}; }
};

ibv_sge piece_of(const ibv_mr* mr, std::size_t offset, std::size_t length);
Remote remote_of(const ibv_mr* mr);

// A mapping and its registration.
struct Region : Mapping {
    Region(ibv_pd* pd, std::size_t length, unsigned access = full_access, Memory kind = Memory::ordinary);
    [[nodiscard]] ibv_sge piece(std::size_t offset, std::size_t length) const {
        return piece_of(mr.get(), offset, length);
    }
    [[nodiscard]] Remote remote() const { return remote_of(mr.get()); }

    Owned<ibv_mr> mr;
};

}  // namespace anyverbs::test
