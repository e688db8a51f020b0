// The descriptors through which a DevX program hears of events, and of the end of an asynchronous query.
#pragma once

#include <infiniband/mlx5dv.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "nic/base/event_queue.hpp"
#include "nic/objects/context.hpp"
#include "nic/profiles/mlx5/devx/fields.hpp"

namespace anyverbs::nic::mlx5::devx {

class EventChannel;
using EventEntry = std::array<std::byte, eqe::length>;

struct Subscription {
    EventChannel* channel = nullptr;
    std::uint8_t type = 0;
    std::uint64_t cookie = 0;
    Descriptor counter;  // An eventfd that is raised instead, if there is one.
    std::atomic<bool> is_queued{false};
};

class EventChannel final : public Exposed<mlx5dv_devx_event_channel, EventChannel>, public Object {
public:
    EventChannel(Context& context, std::uint32_t flags);

    // With the object's worker. False if there is no memory for it.
    bool raise(Subscription& subscription, const EventEntry& entry) noexcept;
    void withdraw(const Subscription& subscription) noexcept;
    // Without any lock. Gives the length of the event, or zero with the reason in errno.
    std::size_t wait(std::span<std::byte> result);
    void after_fork_child() noexcept override { events_.renew_after_fork(); }

private:
    struct Event {
        Subscription* subscription;
        EventEntry entry;
    };

    void detach() noexcept override;

    bool omits_data_;
    EventQueue<Event> events_;
};

class AnswerChannel final : public Exposed<mlx5dv_devx_cmd_comp, AnswerChannel>, public Object {
public:
    explicit AnswerChannel(Context& context);

    void add(std::uint64_t wr_id, std::span<const std::byte> output);
    // Without any lock. Gives 0 or an errno.
    int wait(std::span<std::byte> result);
    void after_fork_child() noexcept override { answers_.renew_after_fork(); }

private:
    EventQueue<std::vector<std::byte>> answers_;
};

}  // namespace anyverbs::nic::mlx5::devx
