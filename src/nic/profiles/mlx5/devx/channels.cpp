#include "nic/profiles/mlx5/devx/channels.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/profiles/mlx5/devx/devx_object.hpp"

namespace anyverbs::nic::mlx5::devx {

EventChannel::EventChannel(Context& context, std::uint32_t flags)
    : Object(context, ObjectKind::vendor_channel), omits_data_(flags != 0) {
    if (flags > MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA)
        refuse(EINVAL, "flags {:#x} have unknown bits", flags);
    handle.fd = events_.fd();
}

void EventChannel::detach() noexcept {
    const Exclusive all(core());
    const auto& objects = context().objects;
    for (Object* object = objects.first(); object != nullptr; object = objects.after(*object)) {
        if (object->kind() == ObjectKind::vendor_object) static_cast<DevxObject&>(*object).unsubscribe(this);
    }
}

bool EventChannel::raise(Subscription& subscription, const EventEntry& entry) noexcept {
    if (subscription.counter) {
        eventfd_write(subscription.counter.get(), 1);
        return true;
    }
    // Events without data cannot be told apart, so one stands for all that have not been read.
    if (subscription.is_queued.exchange(true) && omits_data_) return true;
    try {
        events_.push({&subscription, entry});
        return true;
    } catch (const std::bad_alloc&) {
        return subscription.is_queued = false;
    }
}

void EventChannel::withdraw(const Subscription& subscription) noexcept {
    if (subscription.is_queued || !omits_data_)
        events_.withdraw([&](const Event& event) { return event.subscription == &subscription; });
}

std::size_t EventChannel::wait(std::span<std::byte> result) {
    constexpr std::size_t cookie_length = sizeof(Subscription::cookie);
    const std::size_t length = cookie_length + (omits_data_ ? 0 : eqe::length);
    if (result.size() < length) {
        errno = explained(EINVAL, "mlx5dv_devx_get_event: event_resp_len is {}, and an event has {} bytes",
                          result.size(), length);
        return 0;
    }
    const bool has_come = events_.wait([&](const Event& event) {
        event.subscription->is_queued = false;
        std::memcpy(result.data(), &event.subscription->cookie, cookie_length);
        std::memcpy(result.data() + cookie_length, event.entry.data(), length - cookie_length);
    });
    return has_come ? length : 0;
}

AnswerChannel::AnswerChannel(Context& context) : Object(context, ObjectKind::vendor_channel) {
    handle.fd = answers_.fd();
}

void AnswerChannel::add(std::uint64_t wr_id, std::span<const std::byte> output) {
    std::vector<std::byte> answer(sizeof wr_id + output.size());
    std::memcpy(answer.data(), &wr_id, sizeof wr_id);
    std::ranges::copy(output, answer.begin() + sizeof wr_id);
    answers_.push(answer);
}

int AnswerChannel::wait(std::span<std::byte> result) {
    std::size_t length = 0;
    const bool has_come = answers_.wait([&](const std::vector<std::byte>& answer) {
        length = answer.size();
        if (length <= result.size()) std::ranges::copy(answer, result.begin());
        return length <= result.size();
    });
    if (!has_come) return errno;
    return length <= result.size()
               ? 0
               : explained(ENOSPC, "mlx5dv_devx_get_async_cmd_comp: cmd_resp_len is {}, and the answer has {} bytes",
                           result.size(), length);
}

}  // namespace anyverbs::nic::mlx5::devx
