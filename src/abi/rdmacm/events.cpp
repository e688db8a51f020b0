// Fetching events, and the work that librdmacm does on the way: new ids, queue pair transitions, multicast attachment.
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "abi/rdmacm/handle.hpp"
#include "abi/rdmacm/newer.hpp"
#include "nic/base/dice.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/held.hpp"
#include "nic/base/supervised.hpp"
#include "nic/inspect/probes.hpp"

namespace anyverbs::abi::rdmacm {
namespace {

using nic::cm::Id;

// The newer types lie outside the enumeration that we may be compiled with, so a type is never loaded as one.
int number_of(const rdma_cm_event_type& type) noexcept {
    int number = 0;
    std::memcpy(&number, &type, sizeof number);
    return number;
}

// An event that the program holds.
struct Delivery : rdma_cm_event {
    Delivery(Handle& subject, const nic::cm::Event& source)
        : rdma_cm_event{.id = &subject, .status = source.status, .param = source.parameters},
          private_data(source.private_data),
          count(subject.unacknowledged),
          join_count(source.join_count) {
        set_type(source.type);
        if (param.conn.private_data_len != 0) param.conn.private_data = private_data.data();
        ++*count;
        if (join_count) ++*join_count;
    }
    Delivery(const Delivery&) = delete;
    Delivery& operator=(const Delivery&) = delete;
    ~Delivery() {
        if (join_count) --*join_count;
        --*count;
    }

    // Leaves what a program that reads it after acknowledging could find. free() always takes the first two words.
    void spoil(const settings::Settings& settings) noexcept {
        std::uint64_t state = settings.seed;
        const auto scribble = [&](auto& field) {
            for (std::byte& byte : std::as_writable_bytes(std::span(&field, 1)))
                byte = static_cast<std::byte>(nic::next_random(state) | 0x80);
        };
        scribble(id);
        scribble(listen_id);
        if (!settings.allows(settings::Liberty::private_data)) return;
        nic::note_taken(settings::Liberty::private_data);
        scribble(event);
        scribble(status);
        scribble(param);
        scribble(private_data);
        param.conn.private_data = private_data.data();  // Wrong bytes are easier to trace than a crash.
    }

    void set_type(int type) noexcept { std::memcpy(&event, &type, sizeof type); }
    [[nodiscard]] int type() const noexcept { return number_of(event); }

    // Runs `step`, and turns this into an event of type `failure` if it is refused.
    template <class Step>
    bool attempt(rdma_cm_event_type failure, Step step) noexcept {
        const int code = returning_errno("rdma_get_cm_event", step);
        if (code != 0) {
            event = failure;
            status = -code;
        }
        return code == 0;
    }

    nic::cm::PrivateData private_data;
    EventCount count;
    EventCount join_count;
    bool is_explained = false;
};

void complete_connection(Delivery& delivery, Handle& handle) noexcept {
    delivery.event = RDMA_CM_EVENT_ESTABLISHED;
    handle.connect_failed = !delivery.attempt(RDMA_CM_EVENT_CONNECT_ERROR, [&] {
        handle.connect_queue_pair(nullptr);
        handle.locked([](Id& id) { id.establish(); });
    });
    if (handle.connect_failed) handle.fail_queue_pair();
}

// Null if there is nothing to report.
rdma_cm_event* deliver_next(Library& library, EventChannel& channel, bool is_programs) {
    std::shared_ptr<Handle> requester;
    std::shared_ptr<Delivery> delivery;
    std::string cause;
    bool attach = false;
    {
        const nic::Guard guard(library.lock);
        auto event = channel.events.take();
        while (event && event->requester && event->requester->has_lost_device()) event = channel.events.take();
        if (!event) return nullptr;
        auto& subject = *static_cast<Handle*>(event->id.owner);
        delivery = std::make_shared<Delivery>(subject, *event);  // Holds rdma_destroy_id off from here on.
        attach = event->attach;
        cause = std::move(event->cause);
        if (event->requester) {
            requester = std::make_shared<Handle>(subject.context, subject.ps, subject.qp_type);
            requester->inner = std::move(event->requester);
            requester->inner->owner = requester.get();
        }
    }

    delivery->is_explained = !cause.empty();
    if (delivery->is_explained) {
        // Clients try again until their server listens.
        const nic::Routine routine({.recovery = nic::Setback::Recovery::connection, .call = "rdma_connect"});
        nic::explain("{}", cause);
    }
    if (delivery->type() == RDMA_CM_EVENT_CONNECT_RESPONSE || delivery->type() == RDMA_CM_EVENT_ESTABLISHED)
        nic::note_connection();
    auto& handle = *static_cast<Handle*>(delivery->id);
    switch (delivery->type()) {
        case RDMA_CM_EVENT_ADDR_RESOLVED: delivery->attempt(RDMA_CM_EVENT_ADDR_ERROR, [&] { handle.publish(); }); break;
        case RDMA_CM_EVENT_ROUTE_RESOLVED: handle.publish(); break;
        case RDMA_CM_EVENT_CONNECT_REQUEST:
            requester->move_to(handle.synchronous ? nullptr : &channel);
            requester->publish();
            delivery->listen_id = &handle;
            delivery->id = requester.get();
            break;
        case RDMA_CM_EVENT_CONNECT_RESPONSE:
            if (handle.qp != nullptr) complete_connection(*delivery, handle);
            break;
        case RDMA_CM_EVENT_REJECTED:
            if (handle.connect_failed) return nullptr;
            handle.fail_queue_pair();
            break;
        case RDMA_CM_EVENT_DISCONNECTED:
            if (handle.connect_failed) return nullptr;
            break;
        case RDMA_CM_EVENT_MULTICAST_JOIN:
            if (!attach || handle.qp == nullptr) break;
            delivery->attempt(RDMA_CM_EVENT_MULTICAST_ERROR, [&] {
                const ibv_ah_attr& group = delivery->param.ud.ah_attr;
                check_verb(ibv_attach_mcast(handle.qp, &group.grh.dgid, group.dlid), "ibv_attach_mcast");
            });
            break;
        default: break;
    }
    const nic::Guard guard(library.lock);
    if (requester) library.ledger.enter(Ledger::Kind::id, requester.get(), requester, true);
    library.ledger.enter(Ledger::Kind::event, delivery.get(), delivery, is_programs);
    return delivery.get();
}

}  // namespace

bool is_join(const rdma_cm_event* event, const EventCount& join_count) {
    if (event == nullptr) return false;
    Library& library = Library::obtain();
    const nic::Guard guard(library.lock);
    library.ledger.vet(Ledger::Kind::event, event);
    return static_cast<const Delivery*>(event)->join_count == join_count;
}

int fetch_event(const char* call, rdma_event_channel* channel, rdma_cm_event** event, bool is_programs) {
    std::shared_ptr<EventChannel> source;
    const auto find = [&] {
        given(event, "event");
        source = Library::obtain().find_channel(channel);
    };
    if (returning_errno(call, find) != 0) return -1;
    rdma_cm_event* next = nullptr;
    pthread_testcancel();
    do {
        if (returning_errno(call, [&] { next = deliver_next(Library::obtain(), *source, is_programs); }) != 0)
            return -1;
    } while (next == nullptr && source->events.wait());
    if (next == nullptr) return -1;
    *event = next;
    return 0;
}

int await_outcome(const char* call, Handle& handle) {
    handle.acknowledge_held_event();
    if (fetch_event(call, handle.channel, &handle.event, false) != 0) return -1;
    const auto& outcome = *static_cast<Delivery*>(handle.event);
    if (outcome.status == 0) return 0;
    if (!outcome.is_explained)
        nic::explain("{} ended in {} with status {}", call, rdma_event_str(outcome.event), outcome.status);
    errno = outcome.type() == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : std::abs(outcome.status);
    return -1;
}

}  // namespace anyverbs::abi::rdmacm

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::rdmacm;

extern "C" {

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
    return fetch_event(__func__, channel, event, true);
}

int rdma_ack_cm_event(rdma_cm_event* event) {
    return returning_minus_one(__func__, [&] {
        Library& library = Library::obtain();
        const nic::Guard guard(library.lock);
        const auto removed = library.ledger.remove(Ledger::Kind::event, event);
        static_cast<Delivery*>(event)->spoil(library.manager.core.settings);
    });
}

int rdma_write_cm_event(rdma_cm_id* id, rdma_cm_event_type event, int status, std::uint64_t arg) {
    return returning_minus_one(__func__, [&] {
        const int type = number_of(event);
        if (type != event_user) nic::refuse(EINVAL, "event {} cannot be written: only RDMA_CM_EVENT_USER can", type);
        Handle::from(id).locked([&](Id& inner) { inner.post_notice(type, status, arg); });
    });
}

const char* rdma_event_str(rdma_cm_event_type event) {
    static constexpr std::array names{
        "RDMA_CM_EVENT_ADDR_RESOLVED",  "RDMA_CM_EVENT_ADDR_ERROR",        "RDMA_CM_EVENT_ROUTE_RESOLVED",
        "RDMA_CM_EVENT_ROUTE_ERROR",    "RDMA_CM_EVENT_CONNECT_REQUEST",   "RDMA_CM_EVENT_CONNECT_RESPONSE",
        "RDMA_CM_EVENT_CONNECT_ERROR",  "RDMA_CM_EVENT_UNREACHABLE",       "RDMA_CM_EVENT_REJECTED",
        "RDMA_CM_EVENT_ESTABLISHED",    "RDMA_CM_EVENT_DISCONNECTED",      "RDMA_CM_EVENT_DEVICE_REMOVAL",
        "RDMA_CM_EVENT_MULTICAST_JOIN", "RDMA_CM_EVENT_MULTICAST_ERROR",   "RDMA_CM_EVENT_ADDR_CHANGE",
        "RDMA_CM_EVENT_TIMEWAIT_EXIT",  "RDMA_CM_EVENT_ADDRINFO_RESOLVED", "RDMA_CM_EVENT_ADDRINFO_ERROR",
    };
    static_assert(names.size() == event_addrinfo_error + 1);
    const auto index = static_cast<std::size_t>(number_of(event));
    return index < names.size() ? names[index] : "UNKNOWN EVENT";
}

}  // extern "C"
