// Making, moving and destroying ids, their options, and the endpoints that wrap them.
#include <infiniband/sa.h>
#include <rdma/rdma_verbs.h>

#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "abi/rdmacm/handle.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/objects/queue_pair.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::rdmacm;
using nic::cm::Id;

namespace {

Handle* create_id(rdma_event_channel* channel, void* context, rdma_port_space space, ibv_qp_type type) {
    auto handle = std::make_shared<Handle>(context, space, type);
    {
        const nic::Guard guard(handle->library.lock);
        handle->inner = std::make_unique<Id>(handle->library.manager, space, type);
        handle->inner->owner = handle.get();
    }
    handle->move_to(channel);
    const nic::Guard guard(handle->library.lock);
    handle->library.ledger.enter(Ledger::Kind::id, handle.get(), handle, true);
    return handle.get();
}

// Under the control lock.
void check_queue_pair_is_gone(const Handle& handle) {
    auto* checker = nic::check::Checker::if_any();
    if (checker == nullptr || handle.qp == nullptr || handle.created_qp_number == 0) return;
    const auto* found = static_cast<nic::QueuePair*>(checker->core.queues.find_qp(handle.created_qp_number));
    if (found == nullptr || found->handle_address() != handle.qp) return;
    checker->blame(nic::check::Severity::advice, nic::check::FindingKind::leak, handle.qp,
                   "an id is destroyed before its queue pair {:#x}. Call rdma_destroy_qp first",
                   handle.created_qp_number);
}

template <class T>
T option_value(std::span<const std::byte> bytes) {
    if (bytes.size() != sizeof(T))
        nic::refuse(EINVAL, "optlen is {}, and this option takes {}", bytes.size(), sizeof(T));
    T value{};
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
}

ibv_path_record primary_path(std::span<const std::byte> bytes) {
    if (bytes.size() % sizeof(ibv_path_data) != 0) {
        nic::refuse(EINVAL, "optlen is {}: give whole ibv_path_data entries of {}", bytes.size(),
                    sizeof(ibv_path_data));
    }
    for (; !bytes.empty(); bytes = bytes.subspan(sizeof(ibv_path_data))) {
        const auto entry = option_value<ibv_path_data>(bytes.first(sizeof(ibv_path_data)));
        if (entry.flags == (IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL)) return entry.path;
    }
    nic::refuse(EINVAL, "no path has exactly the flags GMP, PRIMARY and BIDIRECTIONAL");
}

void set_option(Id& id, int level, int name, std::span<const std::byte> bytes) {
    if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH) return id.set_path(primary_path(bytes));
    if (level == RDMA_OPTION_ID) {
        switch (name) {
            case RDMA_OPTION_ID_TOS: return id.set_type_of_service(option_value<std::uint8_t>(bytes));
            case RDMA_OPTION_ID_REUSEADDR: return id.set_reuse_address(option_value<int>(bytes) != 0);
            case RDMA_OPTION_ID_AFONLY: return id.set_ipv6_only(option_value<int>(bytes) != 0);
            case RDMA_OPTION_ID_ACK_TIMEOUT: return id.set_ack_timeout(option_value<std::uint8_t>(bytes));
            default: break;
        }
    }
    nic::refuse(ENOSYS, "there is no option {} at level {}", name, level);
}

int prepare_passive(Handle& handle, const rdma_addrinfo& info, ibv_pd* pd, const ibv_qp_init_attr* attributes) {
    if (rdma_bind_addr(&handle, info.ai_src_addr) != 0) return -1;
    if (pd != nullptr) handle.pd = pd;
    if (attributes != nullptr) handle.request_queue_pair.emplace(*attributes).qp_type = handle.qp_type;
    return 0;
}

int prepare_active(Handle& handle, const rdma_addrinfo& info, ibv_pd* pd, ibv_qp_init_attr* attributes) {
    constexpr int timeout_ms = 2000;
    if (rdma_resolve_addr(&handle, info.ai_src_addr, info.ai_dst_addr, timeout_ms) != 0) return -1;
    if (info.ai_route_len == 0) {
        if (rdma_resolve_route(&handle, timeout_ms) != 0) return -1;
    } else if (rdma_set_option(&handle, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, info.ai_route, info.ai_route_len) != 0 ||
               await_outcome("rdma_create_ep", handle) != 0) {
        return -1;
    }
    if (attributes == nullptr) return 0;
    attributes->qp_type = handle.qp_type;
    return rdma_create_qp(&handle, pd, attributes);
}

}  // namespace

extern "C" {

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space ps) {
    return returning_minus_one(__func__, [&] {
        given(id, "id");
        *id = create_id(channel, context, ps, ps == RDMA_PS_UDP || ps == RDMA_PS_IPOIB ? IBV_QPT_UD : IBV_QPT_RC);
    });
}

int rdma_destroy_id(rdma_cm_id* id) {
    EventCount fetched;
    const auto close = [&] {
        Handle& handle = Handle::from(id);
        handle.locked([&](Id& inner) {
            if (std::exchange(handle.is_being_destroyed, true))
                nic::refuse(EINVAL, "the id is being destroyed already");
            // The threads that held an inherited id's events did not come along.
            if (!inner.is_inherited()) {
                fetched = handle.unacknowledged;
                check_queue_pair_is_gone(handle);
            }
            if (!handle.synchronous) inner.let_events_be_fetched();
            inner.close();
        });
        handle.acknowledge_held_event();
    };
    if (returning_errno(__func__, close) != 0) return -1;
    if (fetched) wait_for_acknowledgements(__func__, fetched);
    Library& library = Library::obtain();
    std::shared_ptr<void> removed;
    const nic::Guard guard(library.lock);
    removed = library.ledger.remove(Ledger::Kind::id, id);
    return 0;
}

int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
    EventCount fetched;
    const auto move = [&] {
        Handle& handle = Handle::from(id);
        fetched = handle.unacknowledged;
        if (handle.synchronous && (channel == nullptr || channel == handle.channel)) {
            nic::refuse(EINVAL, "the id is synchronous already: give it a channel from rdma_create_event_channel");
        }
        if (handle.synchronous) handle.acknowledge_held_event();
        handle.move_to(channel);
    };
    if (returning_errno(__func__, move) != 0) return -1;
    // Once this returns, no thread is still handling an event from the old channel.
    wait_for_acknowledgements(__func__, fetched);
    return 0;
}

int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, std::size_t optlen) {
    return returning_minus_one(__func__, [&] {
        const std::span bytes(static_cast<const std::byte*>(given(optval, "optval")), optlen);
        Handle::from(id).locked([&](Id& inner) { set_option(inner, level, optname, bytes); });
    });
}

int rdma_create_ep(rdma_cm_id** id, rdma_addrinfo* res, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    return returning_minus_one(__func__, [&] {
        given(id, "id");
        if (given(res, "res")->ai_connect_len != 0) {
            nic::refuse(EOPNOTSUPP, "ai_connect is for AF_IB addresses, which are not supported: leave it empty");
        }
        std::unique_ptr<rdma_cm_id, void (*)(rdma_cm_id*)> endpoint(
            create_id(nullptr, nullptr, static_cast<rdma_port_space>(res->ai_port_space),
                      static_cast<ibv_qp_type>(res->ai_qp_type)),
            rdma_destroy_ep);
        Handle& handle = Handle::from(endpoint.get());
        const int result = (res->ai_flags & RAI_PASSIVE) != 0 ? prepare_passive(handle, *res, pd, qp_init_attr)
                                                              : prepare_active(handle, *res, pd, qp_init_attr);
        if (result != 0) nic::refuse(errno, "the endpoint could not be set up");
        *id = endpoint.release();
    });
}

void rdma_destroy_ep(rdma_cm_id* id) {
    const auto destroy_queues = [&] {
        Handle& handle = Handle::from(id);
        if (handle.qp != nullptr) handle.destroy_queue_pair();
        if (handle.srq != nullptr) handle.destroy_shared_queue();
    };
    if (returning_errno(__func__, destroy_queues) == 0) rdma_destroy_id(id);
}

}  // extern "C"
