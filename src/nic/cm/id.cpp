#include "nic/cm/id.hpp"

#include <array>
#include <cerrno>
#include <cstring>

#include "nic/base/refusal.hpp"
#include "nic/base/supervised.hpp"
#include "nic/cm/manager.hpp"

namespace anyverbs::nic::cm {
namespace {

ibv_qp_type implied_type(rdma_port_space space, ibv_qp_type wanted) {
    switch (space) {
        case RDMA_PS_TCP: return IBV_QPT_RC;
        case RDMA_PS_UDP:
        case RDMA_PS_IPOIB: return IBV_QPT_UD;
        case RDMA_PS_IB: return wanted;
    }
    refuse(EINVAL, "{:#x} is not a port space: use RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB or RDMA_PS_IPOIB",
           static_cast<unsigned>(space));
}

}  // namespace

Id::Id(Manager& manager, rdma_port_space space, ibv_qp_type qp_type)
    : manager_(manager),
      space_(space),
      qp_type_(implied_type(space, qp_type)),
      starting_psn_(random_bits() & 0xffffff),
      number_(manager.enrol(*this)),
      timer_(manager.core.control.timers, [this] { timer_expired(); }) {}

Id::~Id() {
    close();
    manager_.remove(number_);
}

void Id::require(bool allowed, const char* remedy) const {
    static constexpr std::array descriptions{
        "has no address",
        "is bound",
        "is listening",
        "has resolved its address",
        "is still resolving its route",
        "has resolved its route",
        "has sent a connection request",
        "holds a connection request",
        "has accepted a request",
        "has been accepted",
        "is connected",
        "is disconnecting",
        "has been disconnected by its peer",
        "has finished with its peer, or lost it",
    };
    static_assert(descriptions.size() == static_cast<std::size_t>(State::removed));
    require_usable();
    if (!allowed) refuse(EINVAL, "the id {}: {}", descriptions.at(static_cast<std::size_t>(state_)), remedy);
}

void Id::require_usable() const {
    if (state_ == State::removed) refuse(ENXIO, "a fault rule has removed the id's device: it can only be destroyed");
    if (state_ == State::closed) refuse(EINVAL, "the id is being destroyed");
    if (state_ == State::inherited) refuse(EINVAL, "the id belongs to the parent process: create ids after fork");
}

const Device& Id::device() const {
    require(route_.device != nullptr, "it gets a device when it resolves an address, or binds one that is no wildcard");
    return *route_.device;
}

void Id::move_to(EventChannel& channel) {
    require_usable();
    for (const auto& event : events_) {
        channel_->withdraw(*event);
        channel.add(*event);
    }
    channel.ids_.push_back(*this);
    channel_ = &channel;
}

// That thread may have seen the channel readable already. Linux has the same race, but our events come so soon after
// the calls that cause them that programs such as rping would often lose it, and block for ever. Without that
// grace, the thread has about as long as the kernel takes to destroy an id.
void Id::let_events_be_fetched() noexcept {
    const bool graceful = manager_.has_grace();
    const std::uint64_t deadline = now_ns() + (graceful ? 200'000'000 : 2'000'000);
    while (!is_inherited() && !events_.empty() && channel_->has_other_blocking_reader()) {
        if (now_ns() > deadline) {
            if (!graceful) note_taken(settings::Liberty::no_grace);
            return channel_->forget_reader();
        }
        manager_.core.control.unlock();
        sleep_ns(50'000);
        manager_.core.control.lock();
    }
}

void Id::close() noexcept {
    if (is_inherited()) return;
    catch_up();
    say_goodbye();
    for (const auto& event : events_) channel_->withdraw(*event);
    release();
    state_ = State::closed;
    events_.clear();  // This rejects the requests that the program never saw.
}

// The events stay until the id is destroyed: they may own other ids, which the manager is walking over.
void Id::after_fork_child() noexcept {
    for (const auto& event : events_) event->unlink();
    release();
    state_ = State::inherited;
}

void Id::lose_device() {
    if (state_ >= State::removed) return;
    take_late_ready();
    // As in Linux, an id hears nothing before it is accepted.
    const bool is_told = channel_ != nullptr && state_ != State::request_received;
    say_goodbye();
    leave_network();
    state_ = State::removed;
    if (is_told) post(RDMA_CM_EVENT_DEVICE_REMOVAL);
}

void Id::leave_network() noexcept {
    if (state_ == State::listening) manager_.remove_listener(*this);
    finish();
    binding_.reset();
}

void Id::release() noexcept {
    leave_network();
    memberships_.clear();
    unlink();
    channel_ = nullptr;
}

void Id::set_alarm(Alarm alarm, std::uint64_t delay_ns) noexcept {
    alarm_ = alarm;
    timer_.start(delay_ns);
}

std::unique_ptr<Event> Id::make_event(int type, int status) { return std::make_unique<Event>(*this, type, status); }

void Id::post(std::unique_ptr<Event> event) { channel_->add(*events_.emplace_back(std::move(event))); }

void Id::post_notice(int type, int status, std::uint64_t argument) {
    require_usable();
    auto event = make_event(type, status);
    std::memcpy(&event->parameters, &argument, sizeof argument);
    post(std::move(event));
}

std::unique_ptr<Event> Id::release_first_event() noexcept {
    auto event = std::move(events_.front());
    events_.pop_front();
    return event;
}

void Id::set_reuse_address(bool value) {
    require(state_ == State::idle || (value && state_ != State::listening), "set REUSEADDR before binding");
    reuse_address_ = value;
}

void Id::set_ipv6_only(bool value) {
    require(state_ == State::idle || state_ == State::bound, "set AFONLY before listening or resolving");
    ipv6_only_ = value;
}

void Id::set_ack_timeout(std::uint8_t value) {
    require_usable();
    if (qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_XRC_SEND) {
        refuse(EINVAL, "only an RC or XRC send id waits for acknowledgements, and has an ACK timeout");
    }
    ack_timeout_ = value;
}

}  // namespace anyverbs::nic::cm
