// rdma_getaddrinfo and its asynchronous twin: the system's resolver, in the connection manager's terms.
#include <netdb.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "abi/rdmacm/handle.hpp"
#include "abi/rdmacm/newer.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::rdmacm;
using nic::cm::Id;

namespace {

// From malloc, because programs put their own allocations in a result and leave them to rdma_freeaddrinfo.
template <class T>
T* duplicate(const T* original, std::size_t size) {
    void* copy = std::malloc(size);
    if (copy == nullptr) throw std::bad_alloc();
    return static_cast<T*>(std::memcpy(copy, original, size));
}

void set_address(sockaddr*& field, socklen_t& field_length, const sockaddr* address, socklen_t length) {
    if (length == 0) return;
    if (address == nullptr) nic::refuse(EINVAL, "hints give a length of {} for an address that is null", length);
    field = duplicate(address, length);
    field_length = length;
}

addrinfo system_hints(const rdma_addrinfo& hints) noexcept {
    addrinfo result{};
    if ((hints.ai_flags & RAI_PASSIVE) != 0) result.ai_flags |= AI_PASSIVE;
    if ((hints.ai_flags & RAI_NUMERICHOST) != 0) result.ai_flags |= AI_NUMERICHOST;
    if (hints.ai_family != AF_IB) result.ai_family = hints.ai_family;
    if (hints.ai_qp_type != 0) result.ai_socktype = hints.ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM;
    if (hints.ai_port_space == RDMA_PS_TCP) result.ai_protocol = IPPROTO_TCP;
    if (hints.ai_port_space == RDMA_PS_UDP || hints.ai_port_space == RDMA_PS_IPOIB) result.ai_protocol = IPPROTO_UDP;
    return result;
}

// Returns 0 or a getaddrinfo error.
int look_up(const char* node, const char* service, const rdma_addrinfo& hints, rdma_addrinfo& result) {
    const addrinfo wanted = system_hints(hints);
    addrinfo* first = nullptr;
    if (const int error = getaddrinfo(node, service, &wanted, &first); error != 0) {
        return nic::explained(error, "node \"{}\" and service \"{}\" cannot be resolved: {}",
                              node != nullptr ? node : "", service != nullptr ? service : "", gai_strerror(error));
    }
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> found(first, freeaddrinfo);
    const bool datagram = found->ai_socktype == SOCK_DGRAM;
    result.ai_flags = hints.ai_flags & RAI_PASSIVE;
    result.ai_family = found->ai_family;
    if (result.ai_qp_type == 0) result.ai_qp_type = datagram ? IBV_QPT_UD : IBV_QPT_RC;
    if (result.ai_port_space == 0) result.ai_port_space = datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
    if (result.ai_flags == RAI_PASSIVE) {
        set_address(result.ai_src_addr, result.ai_src_len, found->ai_addr, found->ai_addrlen);
    } else {
        set_address(result.ai_dst_addr, result.ai_dst_len, found->ai_addr, found->ai_addrlen);
    }
    return 0;
}

// Returns 0 or a getaddrinfo error.
int resolve(const char* node, const char* service, const rdma_addrinfo* given_hints, AddressInfo& out) {
    if (node == nullptr && service == nullptr && given_hints == nullptr) {
        nic::refuse(EINVAL, "node, service and hints are all null: give at least one");
    }
    const rdma_addrinfo hints = given_hints != nullptr ? *given_hints : rdma_addrinfo{};
    if ((hints.ai_flags & rai_subnet_administrator) != 0) {
        nic::refuse(EOPNOTSUPP, "RAI_SA needs a subnet administrator's service records: resolve an IP address");
    }
    if ((hints.ai_flags & RAI_FAMILY) != 0 && hints.ai_family == AF_IB) {
        nic::refuse(EOPNOTSUPP, "AF_IB addresses are not supported: use IPv4 or IPv6");
    }
    const rdma_addrinfo blank{.ai_flags = hints.ai_flags,
                              .ai_family = hints.ai_family,
                              .ai_qp_type = hints.ai_qp_type,
                              .ai_port_space = hints.ai_port_space};
    AddressInfo result(duplicate(&blank, sizeof blank));
    if (node == nullptr && service == nullptr) {
        set_address(result->ai_dst_addr, result->ai_dst_len, hints.ai_dst_addr, hints.ai_dst_len);
    } else if (const int error = look_up(node, service, hints, *result); error != 0) {
        return error;
    }
    if (result->ai_src_len == 0)
        set_address(result->ai_src_addr, result->ai_src_len, hints.ai_src_addr, hints.ai_src_len);
    out = std::move(result);
    return 0;
}

}  // namespace

extern "C" {

int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints, rdma_addrinfo** res) {
    int error = 0;
    const auto body = [&] {
        given(res, "res");
        AddressInfo result;
        error = resolve(node, service, hints, result);
        if (error == 0) *res = result.release();
    };
    return returning_errno(__func__, body) != 0 ? -1 : error;
}

void rdma_freeaddrinfo(rdma_addrinfo* res) {
    while (res != nullptr) {
        std::free(res->ai_src_addr);
        std::free(res->ai_dst_addr);
        std::free(res->ai_src_canonname);
        std::free(res->ai_dst_canonname);
        std::free(res->ai_route);
        std::free(res->ai_connect);
        std::free(std::exchange(res, res->ai_next));
    }
}

int rdma_resolve_addrinfo(rdma_cm_id* id, const char* node, const char* service, const rdma_addrinfo* hints) {
    return completing(__func__, id, [&](Handle& handle) {
        AddressInfo result;
        if (resolve(node, service, hints, result) != 0) nic::refuse(ENOENT, "the address is not known");
        handle.locked([&](Id& inner) {
            if (handle.resolved) nic::refuse(EBUSY, "the last result is still waiting for rdma_query_addrinfo");
            inner.post_notice(event_addrinfo_resolved, 0, 0);
            handle.resolved = std::move(result);
        });
        return true;
    });
}

int rdma_query_addrinfo(rdma_cm_id* id, rdma_addrinfo** info) {
    return returning_minus_one(__func__, [&] {
        Handle& handle = Handle::from(id);
        given(info, "info");
        const nic::Guard guard(handle.library.lock);
        if (!handle.resolved) nic::refuse(ENOENT, "there is no result: call rdma_resolve_addrinfo first");
        *info = handle.resolved.release();
    });
}

}  // extern "C"
