#include "abi/rdmacm/handle.hpp"

#include <endian.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "nic/inspect/check/checker.hpp"

namespace anyverbs::abi::rdmacm {

using nic::cm::Id;

Handle::Handle(void* user_context, rdma_port_space space, ibv_qp_type type) : rdma_cm_id{} {
    context = user_context;
    ps = space;
    qp_type = type;
}

Handle::~Handle() {
    {
        const nic::Guard guard(library.lock);
        inner.reset();
    }
    if (synchronous) leave_own_channel(channel);
    if (attached_device) library.detach_id(*attached_device);
}

Handle& Handle::from(rdma_cm_id* id) {
    Library& library = Library::obtain();
    const nic::Guard guard(library.lock);
    library.ledger.vet(Ledger::Kind::id, id);
    auto& handle = *static_cast<Handle*>(id);
    if (!handle.inner->is_closed() || handle.is_being_destroyed) return handle;
    constexpr const char* cause = "the id's event channel has been destroyed. Destroy a channel after all of its ids";
    if (auto* checker = nic::check::Checker::if_any()) {
        checker->findings.add(nic::check::Severity::error, nic::check::FindingKind::bad_handle,
                              {{"used", checker->stacks.here()}, {"created", library.ledger.creation_of(id)}},
                              "{} finds that {}", nic::Call::outermost_name(), cause);
    }
    library.ledger.write_off(id);
    nic::refuse(EBADF, "{}", cause);
}

void Handle::leave_own_channel(rdma_event_channel* own) noexcept {
    try {
        library.destroy_channel(own);
    } catch (const std::exception&) {  // Only the program can have destroyed it.
    }
}

void Handle::move_to(rdma_event_channel* target) {
    const bool own = target == nullptr;
    if (own) target = library.create_channel(false);
    rdma_event_channel* const previous = channel;
    const bool owned_previous = synchronous;
    try {
        const auto found = library.find_channel(target);
        locked([&](Id& id) {
            id.move_to(found->events);
            channel = target;
            synchronous = own;
        });
    } catch (const std::exception&) {
        if (own) leave_own_channel(target);
        throw;
    }
    if (owned_previous) leave_own_channel(previous);
}

void Handle::publish() {
    const nic::cm::ResolvedRoute known = locked([](const Id& id) { return id.route(); });
    known.source.store(route.addr.src_storage);
    known.destination.store(route.addr.dst_storage);
    if (known.device == nullptr) return;
    if (verbs == nullptr) {
        const auto index = static_cast<std::size_t>(known.device->index());
        pd = library.attach_id(index);
        attached_device = index;
        verbs = pd->context;
        port_num = 1;
    }
    route.addr.addr.ibaddr = {known.source_gid, known.destination_gid, htobe16(nic::Device::default_pkey)};
    if (known.path) {
        path = *known.path;
        route.path_rec = &path;
        route.num_paths = 1;
    }
}

const nic::Device& Handle::device() {
    if (verbs == nullptr) {
        nic::refuse(EINVAL,
                    "the id has no device yet: bind an address that is no wildcard, or resolve one and fetch "
                    "RDMA_CM_EVENT_ADDR_RESOLVED");
    }
    return nic::Device::from(verbs->device);
}

void Handle::acknowledge_held_event() noexcept {
    if (event != nullptr) rdma_ack_cm_event(std::exchange(event, nullptr));
}

// Sleeps rather than being woken. The event thread of a program is typically on its way from the acknowledgement back
// into rdma_get_cm_event, and a woken thread could overtake it and destroy the channel first.
void wait_for_acknowledgements(const char* call, const EventCount& unacknowledged) {
    constexpr long longest_pause_ns = 10'000'000;
    constexpr int turns_in_a_second = 100;
    timespec pause{.tv_sec = 0, .tv_nsec = 50'000};
    for (long turn = 0; *unacknowledged > 0; ++turn) {
        if (turn == turns_in_a_second) {
            nic::explain(
                "{} is waiting for rdma_ack_cm_event on {} of the id's events; a listener's include its "
                "connection requests",
                call, unacknowledged->load());
        }
        if (auto* checker = nic::check::Checker::if_any(); checker != nullptr && turn == 2 * turns_in_a_second) {
            const nic::Guard guard(checker->core.control);
            checker->blame(
                nic::check::Severity::error, nic::check::FindingKind::unacknowledged_events, nullptr,
                "{} finds {} of the id's events not acknowledged, and on hardware it would never return. Call "
                "rdma_ack_cm_event for each",
                call, unacknowledged->load());
            return;
        }
        nanosleep(&pause, nullptr);
        pause.tv_nsec = std::min(2 * pause.tv_nsec, longest_pause_ns);
    }
}

void Handle::connect_queue_pair(const rdma_conn_param* accepted) {
    if (qp == nullptr) return;
    // INIT comes again because the access rights depend on the peer's read depth.
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr attributes{.qp_state = state};
        const int mask = locked([&](const Id& id) { return id.describe_transition(attributes); });
        if (accepted != nullptr) {
            attributes.max_dest_rd_atomic = accepted->responder_resources;
            attributes.max_rd_atomic = accepted->initiator_depth;
        }
        check_verb(ibv_modify_qp(qp, &attributes, mask), "ibv_modify_qp");
    }
}

int Handle::fail_queue_pair() noexcept {
    ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
    return qp != nullptr ? ibv_modify_qp(qp, &attributes, IBV_QP_STATE) : 0;
}

}  // namespace anyverbs::abi::rdmacm
