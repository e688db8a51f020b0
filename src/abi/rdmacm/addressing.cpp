// Binding, listening, resolution and multicast.
#include <netinet/in.h>

#include <cstring>

#include "abi/rdmacm/handle.hpp"
#include "nic/inspect/probes.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::rdmacm;
using nic::cm::Address;
using nic::cm::Id;

namespace {

__be16 port_of(const char* call, rdma_cm_id* id, sockaddr_storage rdma_addr::*end) noexcept {
    static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
    if (id == nullptr) return nic::explained(__be16{0}, "{}: id is null, and on hardware the call would crash", call);
    return reinterpret_cast<const sockaddr_in&>(id->route.addr.*end).sin_port;
}

bool join(Handle& handle, const sockaddr* group, bool receives, void* context) {
    const Address address = Address::from(group, "the group's address");
    handle.locked([&](Id& id) { id.join(address, receives, context); });
    return true;
}

}  // namespace

extern "C" {

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
    return returning_minus_one(__func__, [&] {
        Handle& handle = Handle::from(id);
        const Address address = Address::from(addr, "addr");
        handle.locked([&](Id& inner) { inner.bind(address); });
        try {
            handle.publish();
        } catch (const std::exception&) {  // The device could not be opened, and the program may try again.
            handle.locked([](Id& inner) { inner.unbind(); });
            throw;
        }
    });
}

// Linux leaves a request beyond the backlog to be sent again, so none is ever refused. Here it simply waits its turn.
int rdma_listen(rdma_cm_id* id, int /*backlog*/) {
    return returning_minus_one(__func__, [&] {
        Handle& handle = Handle::from(id);
        handle.library.context(0);  // The NIC thread runs only while some context is open.
        handle.locked([&](Id& inner) {
            inner.listen();
            inner.route().source.store(handle.route.addr.src_storage);
        });
    });
}

int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int /*timeout_ms*/) {
    return completing(__func__, id, [&](Handle& handle) {
        const Address destination = Address::from(dst_addr, "dst_addr");
        std::optional<Address> source;
        if (src_addr != nullptr && src_addr->sa_family == AF_UNSPEC)
            nic::refuse(EINVAL, "src_addr has no address family: pass null to have a source chosen");
        if (src_addr != nullptr) source = Address::from(src_addr, "src_addr");
        handle.locked([&](Id& inner) {
            inner.resolve_address(source, destination);
            destination.store(handle.route.addr.dst_storage);
        });
        return true;
    });
}

int rdma_resolve_route(rdma_cm_id* id, int timeout_ms) {
    return completing(__func__, id, [&](Handle& handle) {
        handle.device();
        if (timeout_ms == 0) nic::refuse(EINVAL, "timeout_ms is 0: give a time, such as 2000");
        handle.locked([](Id& inner) { inner.resolve_route(); });
        return true;
    });
}

__be16 rdma_get_src_port(rdma_cm_id* id) { return port_of(__func__, id, &rdma_addr::src_storage); }

__be16 rdma_get_dst_port(rdma_cm_id* id) { return port_of(__func__, id, &rdma_addr::dst_storage); }

int rdma_join_multicast(rdma_cm_id* id, sockaddr* addr, void* context) {
    return completing(__func__, id, [&](Handle& handle) { return join(handle, addr, true, context); });
}

int rdma_join_multicast_ex(rdma_cm_id* id, rdma_cm_join_mc_attr_ex* mc_join_attr, void* context) {
    return completing(__func__, id, [&](Handle& handle) {
        const rdma_cm_join_mc_attr_ex& wanted = *given(mc_join_attr, "mc_join_attr");
        constexpr std::uint32_t fields = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        if (wanted.comp_mask != fields) {
            nic::refuse(wanted.comp_mask > fields ? EOPNOTSUPP : EINVAL,
                        "comp_mask is {:#x}: set exactly ADDRESS and JOIN_FLAGS", wanted.comp_mask);
        }
        if (wanted.join_flags > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) {
            nic::refuse(EINVAL, "join_flags is {}: use FULLMEMBER or SENDONLY_FULLMEMBER", wanted.join_flags);
        }
        return join(handle, wanted.addr, wanted.join_flags == RDMA_MC_JOIN_FLAG_FULLMEMBER, context);
    });
}

int rdma_leave_multicast(rdma_cm_id* id, sockaddr* addr) {
    EventCount fetched;
    const int result = returning_minus_one(__func__, [&] {
        Handle& handle = Handle::from(id);
        const Address address = Address::from(addr, "addr");
        const nic::cm::Membership left = handle.locked([&](Id& inner) { return inner.leave(address); });
        // This fails, harmlessly, if the queue pair was made after the join.
        if (left.receives && handle.qp != nullptr) ibv_detach_mcast(handle.qp, &left.gid, left.lid);
        fetched = left.unacknowledged;
        if (*fetched != 0 && is_join(handle.event, fetched)) {
            nic::refuse(EINVAL,
                        "the id still holds the event of its join, for which librdmacm would wait for ever: "
                        "call rdma_ack_cm_event(id->event) first, and set id->event to null");
        }
    });
    if (result == 0) wait_for_acknowledgements(__func__, fetched);
    return result;
}

}  // extern "C"
