// An rdma_cm_id as the program holds it, and the steps that several entry points share.
// Call all of this without the control lock.
#pragma once

#include <rdma/rdma_cma.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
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

using nic::cm::EventCount;

struct Handle : rdma_cm_id {
    Handle(void* user_context, rdma_port_space space, ibv_qp_type type);
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle();
    // Refuses what is no id of this process, and an id that has outlived its channel.
    static Handle& from(rdma_cm_id* id);

    // Runs `step` on the manager's id, under the control lock.
    template <class Step>
    auto locked(Step step) {
        const nic::Guard guard(library.lock);
        return step(*inner);
    }

    // A null channel makes the id synchronous, on a channel of its own.
    void move_to(rdma_event_channel* target);
    void leave_own_channel(rdma_event_channel* own) noexcept;
    // Copies what the manager knows into the public fields, and opens the device if there now is one.
    void publish();
    // Refuses unless the program has been told of the id's device.
    const nic::Device& device();
    void acknowledge_held_event() noexcept;
    // Whichever of these the id has, with the completion queues that were made for them.
    void destroy_queue_pair() noexcept;
    void destroy_shared_queue() noexcept;

    // Each does nothing if the program manages the queue pair itself.
    void connect_queue_pair(const rdma_conn_param* accepted);
    int fail_queue_pair() noexcept;

    Library& library = Library::obtain();
    std::unique_ptr<nic::cm::Id> inner;
    const EventCount unacknowledged = std::make_shared<std::atomic<int>>(0);
    std::optional<std::size_t> attached_device;
    std::uint32_t created_qp_number = 0;  // `qp` dangles if the program has used ibv_destroy_qp.
    bool synchronous = false;
    bool is_being_destroyed = false;  // Guarded by the control lock.
    bool connect_failed = false;      // The program has had CONNECT_ERROR, and hears no more of this connection.
    ibv_sa_path_rec path{};
    std::optional<ibv_qp_init_attr> request_queue_pair;  // For the ids that a passive endpoint hands out.
    AddressInfo resolved;                                // Guarded by the control lock.
};

// A cancellation point.
void wait_for_acknowledgements(const char* call, const EventCount& unacknowledged);

// Whether that is the event of a multicast join, which has yet to be acknowledged.
bool is_join(const rdma_cm_event* event, const EventCount& join_count);

// These block, return 0 or -1, and are cancellation points. An event that a synchronous id holds is not the program's.
int fetch_event(const char* call, rdma_event_channel* channel, rdma_cm_event** event, bool is_programs);
int await_outcome(const char* call, Handle& handle);

// Runs `body`, which starts something that ends in an event. A synchronous id then waits for that event.
template <class Body>
int completing(const char* call, rdma_cm_id* id, Body body) {
    bool waits = false;
    const auto start = [&] {
        Handle& handle = Handle::from(id);
        // Read first: once `body` has run, another thread may fetch the event and destroy an asynchronous id.
        const bool synchronous = handle.synchronous;
        waits = body(handle) && synchronous;
    };
    if (returning_errno(call, start) != 0) return -1;
    return waits ? await_outcome(call, *static_cast<Handle*>(id)) : 0;
}

}  // namespace anyverbs::abi::rdmacm
