// An rdma_cm_id as the program holds it, and the steps that several entry points share.
// Call all of this without the control lock.
#pragma once

#include <rdma/rdma_cma.h>

#include <atomic>
#include <memory>
#include <optional>

#include "abi/entry.hpp"
#include "abi/rdmacm/library.hpp"
#include "nic/cm/id.hpp"

namespace anyverbs::abi::rdmacm {

struct FreeAddressInfo {
    void operator()(rdma_addrinfo* info) const noexcept { rdma_freeaddrinfo(info); }
};
using AddressInfo = std::unique_ptr<rdma_addrinfo, FreeAddressInfo>;

// Events that were fetched and not yet acknowledged. They share the count, so acknowledging never touches the id.
using EventCount = std::shared_ptr<std::atomic<int>>;

struct Handle : rdma_cm_id {
    Handle(void* user_context, rdma_port_space space, ibv_qp_type type);
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle();
    static Handle& from(rdma_cm_id* id) { return *static_cast<Handle*>(given(id, "id")); }

    // Runs `step` on the manager's id, under the control lock.
    template <class Step>
    auto locked(Step step) {
        const nic::Guard guard(library.lock);
        return step(*inner);
    }

    // A null channel makes the id synchronous, on a channel of its own.
    void move_to(rdma_event_channel* target);
    // Copies what the manager knows into the public fields, and opens the device if there now is one.
    void publish();
    // Refuses unless the program has been told of the id's device.
    const nic::Device& device();
    void acknowledge_held_event() noexcept;

    // Each does nothing if the program manages the queue pair itself.
    void connect_queue_pair(const rdma_conn_param* accepted);
    int fail_queue_pair() noexcept;

    Library& library = Library::obtain();
    std::unique_ptr<nic::cm::Id> inner;
    const EventCount unacknowledged = std::make_shared<std::atomic<int>>(0);
    bool synchronous = false;
    bool connect_failed = false;  // The program has had CONNECT_ERROR, and hears no more of this connection.
    ibv_sa_path_rec path{};
    std::optional<ibv_qp_init_attr> request_queue_pair;  // For the ids that a passive endpoint hands out.
    AddressInfo resolved;                                // Guarded by the control lock.
};

// A cancellation point.
void wait_for_acknowledgements(const char* call, const EventCount& unacknowledged);

// These block, return 0 or -1, and are cancellation points.
int fetch_event(const char* call, rdma_event_channel* channel, rdma_cm_event** event);
int await_outcome(const char* call, Handle& handle);

// Runs `body`, which starts something that ends in an event. A synchronous id then waits for that event.
template <class Body>
int completing(const char* call, rdma_cm_id* id, Body body) {
    // Read first: once `body` has run, another thread may fetch the event and destroy an asynchronous id.
    const bool waits = id != nullptr && static_cast<Handle*>(id)->synchronous;
    bool event_follows = false;
    if (returning_errno(call, [&] { event_follows = body(Handle::from(id)); }) != 0) return -1;
    return waits && event_follows ? await_outcome(call, *static_cast<Handle*>(id)) : 0;
}

}  // namespace anyverbs::abi::rdmacm
