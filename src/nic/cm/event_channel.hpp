// Events, and the channel on which a program waits for them. All but wait() need the control lock.
#pragma once

#include <rdma/rdma_cma.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "nic/base/event_queue.hpp"
#include "nic/base/intrusive_list.hpp"
#include "nic/cm/message.hpp"

namespace anyverbs::nic::cm {

class Id;

// Events that were fetched and not yet acknowledged. They share the count, so acknowledging never touches the id.
using EventCount = std::shared_ptr<std::atomic<int>>;

// Belongs to its id and is listed in the id's channel, so that one id's events are withdrawn without a search.
struct Event : ListLink<Event> {
    Event(Id& subject, int kind, int result);
    ~Event();

    Id& id;
    int type;  // An rdma_cm_event_type, perhaps one newer than our headers.
    int status;
    decltype(rdma_cm_event::param) parameters{};  // If they give a length of private data, it is in `private_data`.
    PrivateData private_data{};
    std::unique_ptr<Id> requester;  // The new id of a connection request; `id` is the listener.
    bool attach = false;            // A multicast join that the id's queue pair should receive from.
    EventCount join_count;          // Of the membership that it announces.
    std::string cause;              // Of a failure that programs commonly answer by trying again.
};

class EventChannel {
public:
    [[nodiscard]] int fd() const noexcept { return descriptor_.fd(); }

    // Blocks unless the program has set O_NONBLOCK. False leaves the reason in errno. A cancellation point.
    [[nodiscard]] bool wait() const;
    // Null if there is none. One must follow each wait().
    std::unique_ptr<Event> take() noexcept;

    // Whether another thread reads this channel, and would block if an event that it has polled for were withdrawn.
    [[nodiscard]] bool has_other_blocking_reader() const noexcept;
    void forget_reader() noexcept { reader_ = nullptr; }

    // Gives their number.
    std::size_t close_ids() noexcept;
    void renew_after_fork() noexcept { descriptor_.renew_after_fork(); }

private:
    friend class Id;
    void add(Event& event) noexcept;
    void withdraw(Event& event) noexcept;

    EventDescriptor descriptor_;
    const void* reader_ = nullptr;  // The thread that last fetched an event.
    IntrusiveList<Event> events_;
    IntrusiveList<Id> ids_;
};

}  // namespace anyverbs::nic::cm
