#include "nic/profiles/mlx5/devx/devx_object.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "nic/base/explain.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

constexpr std::uint8_t completion_event = 0;
constexpr std::uint8_t cq_error_event = 4;
constexpr std::uint8_t overrun_syndrome = 1;

constexpr std::array<std::pair<ibv_event_type, std::uint8_t>, 8> event_types{{{IBV_EVENT_COMM_EST, 0x02},
                                                                              {IBV_EVENT_SQ_DRAINED, 0x03},
                                                                              {IBV_EVENT_CQ_ERR, cq_error_event},
                                                                              {IBV_EVENT_QP_FATAL, 0x05},
                                                                              {IBV_EVENT_QP_REQ_ERR, 0x10},
                                                                              {IBV_EVENT_QP_ACCESS_ERR, 0x11},
                                                                              {IBV_EVENT_QP_LAST_WQE_REACHED, 0x13},
                                                                              {IBV_EVENT_SRQ_LIMIT_REACHED, 0x14}}};

// Of path migration, a shared queue's catastrophe, and DC targets. None of them ever happens here.
constexpr std::array<std::uint8_t, 5> silent_types{0x01, 0x07, 0x12, 0x1c, 0x1d};

bool is_event_of_object(std::uint16_t type) noexcept {
    return type == completion_event || std::ranges::count(silent_types, type) != 0 ||
           std::ranges::any_of(event_types, [type](const auto& known) { return known.second == type; });
}

Descriptor copy_of_counter(int counter) {
    Descriptor copy(fcntl(counter, F_DUPFD_CLOEXEC, 0));
    if (!copy) refuse_errno("keep the eventfd");
    std::error_code unreadable;
    const auto kind = std::filesystem::read_symlink(fmt::format("/proc/thread-self/fd/{}", counter), unreadable);
    if (!unreadable && kind != "anon_inode:[eventfd]") refuse(EINVAL, "fd {} is not an eventfd", counter);
    return copy;
}

}  // namespace

DevxObject::DevxObject(Context& context, Input creation, Made made)
    : Object(context, ObjectKind::vendor_object),
      unfinished_(std::move(made.object)),
      subject_(unfinished_.get()),
      number_(made.number),
      uar_(std::move(made.uar)),
      umem_(std::move(made.umem)),
      creation_(creation.bytes().begin(), creation.bytes().end()) {
    handle.context = context.verbs();
}

void DevxObject::attach() {
    const Exclusive all(core());
    unfinished_.release()->listener = this;
}

// A context that closes discards the subject by itself.
void DevxObject::detach() noexcept {
    const Exclusive all(core());
    unsubscribe(nullptr);
    if (subject_ != nullptr) subject_->listener = nullptr;
}

void DevxObject::destroy_with_subject() {
    subject_->destroy();
    subject_ = nullptr;
    Uar* uar = uar_.get();
    Core& shared = core();
    Use<Uar> kept = std::move(uar_);
    destroy();
    if (uar == nullptr) return;
    {
        // Only one thread may find that it was the last.
        const Guard guard(shared.control);
        kept = {};
        if (uar->users() != 0 || !uar->is_freed) return;
    }
    uar->destroy();
}

void free_uar(Uar& uar) {
    {
        const Guard guard(uar.core().control);
        if (uar.is_freed.exchange(true)) refuse(EINVAL, "the UAR has been freed already");
        if (uar.users() != 0) return;
    }
    uar.destroy();
}

void DevxObject::subscribe(EventChannel& channel, std::span<const std::uint16_t> types, std::uint64_t cookie,
                           int counter) {
    channel.check_same_context(context());
    std::list<Subscription> added;
    for (const std::uint16_t type : types) {
        if (!is_event_of_object(type)) refuse(EINVAL, "there is no event {:#x} of a queue", type);
        Subscription& subscription = added.emplace_back();
        subscription.channel = &channel;
        subscription.type = static_cast<std::uint8_t>(type);
        subscription.cookie = cookie;
        if (counter >= 0) subscription.counter = copy_of_counter(counter);
    }
    const Exclusive all(core());
    subscriptions_.splice(subscriptions_.end(), added);
}

void DevxObject::unsubscribe(const EventChannel* channel) noexcept {
    subscriptions_.remove_if([channel](const Subscription& subscription) {
        if (channel != nullptr && subscription.channel != channel) return false;
        subscription.channel->withdraw(subscription);
        return true;
    });
}

bool DevxObject::raise(std::uint8_t type) noexcept {
    EventEntry entry{};
    const Output fields(entry);
    fields.set(eqe::event_type, type);
    fields.set(type == cq_error_event ? eqe::cq_error_cqn : eqe::number, number_);
    if (type == cq_error_event) fields.set(eqe::cq_error_syndrome, overrun_syndrome);
    bool raised = true;
    for (Subscription& subscription : subscriptions_) {
        if (subscription.type == type) raised &= subscription.channel->raise(subscription, entry);
    }
    return raised;
}

bool DevxObject::on_completion() noexcept { return raise(completion_event); }

void DevxObject::on_event(ibv_event_type event) noexcept {
    for (const auto& [known, type] : event_types) {
        if (known == event && !raise(type)) warn("out of memory: an asynchronous event is lost");
    }
}

}  // namespace anyverbs::nic::mlx5::devx
