// Completion queues and counters. An endpoint has one verbs queue; whoever polls it hands each event to where it
// belongs.
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

using detail::Clock;

constexpr timespec nap{.tv_nsec = 200'000};
constexpr std::uint32_t efa_peer_never_answered = 15;

static_assert(static_cast<std::uint64_t>(OperationKind::send) == (FI_MSG | FI_SEND) &&
              static_cast<std::uint64_t>(OperationKind::receive) == (FI_MSG | FI_RECV) &&
              static_cast<std::uint64_t>(OperationKind::read) == (FI_RMA | FI_READ) &&
              static_cast<std::uint64_t>(OperationKind::write) == (FI_RMA | FI_WRITE) &&
              static_cast<std::uint64_t>(OperationKind::remote_write) == (FI_RMA | FI_REMOTE_WRITE));
static_assert(unknown_peer == FI_ADDR_NOTAVAIL && sizeof(OperationContext) <= sizeof(fi_context));

bool can_wait(fi_wait_obj wait) {
    if (wait == FI_WAIT_UNSPEC || wait == FI_WAIT_FD || wait == FI_WAIT_YIELD) return true;
    if (wait == FI_WAIT_NONE) return false;
    throw Error("wait_obj", ENOSYS, "the only wait object is FI_WAIT_FD");
}

template <class Ours>
int control_waiting(fid* handle, int command, void* result) noexcept {
    const int descriptor = from<Ours>(handle).watcher.descriptor();
    if (command == FI_GETWAITOBJ) {
        *static_cast<fi_wait_obj*>(result) = descriptor >= 0 ? FI_WAIT_FD : FI_WAIT_NONE;
        return 0;
    }
    if (command != FI_GETWAIT) return -FI_ENOSYS;
    if (descriptor < 0) return -FI_ENODATA;
    *static_cast<int*>(result) = descriptor;
    return 0;
}

std::uint64_t flags_of(const EndpointEvent& event) noexcept {
    return static_cast<std::uint64_t>(event.kind) | (event.immediate ? FI_REMOTE_CQ_DATA : 0);
}

int error_of(const EndpointEvent& event) noexcept {
    switch (event.status) {
        case Status::flushed: return FI_ECANCELED;
        case Status::local_operation_error:
        case Status::local_protection_error:
        case Status::local_access_error:
        case Status::remote_access_error: return FI_EINVAL;
        case Status::local_length_error:
        case Status::remote_invalid_request: return FI_EMSGSIZE;
        case Status::remote_invalid_destination:
        case Status::remote_operation_error: return FI_ENOTCONN;
        case Status::rnr_retries_exceeded: return FI_ENORX;
        case Status::bad_response: return FI_EREMOTEIO;
        case Status::retries_exceeded: return FI_EHOSTUNREACH;
        case Status::remote_abort: return FI_ECONNABORTED;
        case Status::response_timeout:
            return event.vendor_status == efa_peer_never_answered ? FI_EHOSTUNREACH : FI_ECONNABORTED;
        default: return FI_EIO;
    }
}

// Each format begins with the one before it.
ssize_t take(Queue& queue, void* buffer, std::size_t count, fi_addr_t* sources) noexcept {
    if (queue.empty()) return -FI_EAGAIN;
    if (!queue.front().ok()) return -FI_EAVAIL;
    std::size_t taken = 0;
    for (; taken < count && !queue.empty() && queue.front().ok(); ++taken, ++queue.head) {
        const EndpointEvent& event = queue.front();
        auto* entry = reinterpret_cast<fi_cq_tagged_entry*>(static_cast<char*>(buffer) + taken * queue.entry_size);
        const fi_cq_tagged_entry whole{event.context, flags_of(event), event.length, nullptr,
                                       event.immediate.value_or(0)};
        switch (queue.entry_size) {
            case sizeof(fi_cq_entry): std::memcpy(entry, &whole, sizeof(fi_cq_entry)); break;
            case sizeof(fi_cq_msg_entry): std::memcpy(entry, &whole, sizeof(fi_cq_msg_entry)); break;
            case sizeof(fi_cq_data_entry): std::memcpy(entry, &whole, sizeof(fi_cq_data_entry)); break;
            default: *entry = whole;
        }
        const bool arrived = (whole.flags & (FI_RECV | FI_REMOTE_WRITE)) != 0;
        if (sources != nullptr) sources[taken] = arrived ? event.peer : FI_ADDR_NOTAVAIL;
    }
    return static_cast<ssize_t>(taken);
}

[[gnu::flatten]] ssize_t read_entries(fid_cq* handle, void* buffer, std::size_t count, fi_addr_t* sources) noexcept {
    return guarded([&]() -> ssize_t {
        auto& queue = static_cast<Queue&>(*handle);
        if (queue.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(queue.watcher.domain->lock);
        if (queue.empty() || queue.tail - queue.head < count) queue.watcher.drive();
        return take(queue, buffer, count, sources);
    });
}

// A threshold is only a hint, so one entry is enough.
ssize_t wait_for_entries(fid_cq* handle, void* buffer, std::size_t count, fi_addr_t* sources, const void* /*threshold*/,
                         int timeout) noexcept {
    return guarded([&]() -> ssize_t {
        auto& queue = static_cast<Queue&>(*handle);
        if (queue.origin.is_inherited()) return refuse_inherited();
        std::unique_lock lock(queue.watcher.domain->lock);
        queue.watcher.wait(lock, timeout, [&] { return !queue.empty() || queue.signalled.exchange(false); });
        return take(queue, buffer, count, sources);
    });
}

ssize_t read_error(fid_cq* handle, fi_cq_err_entry* entry, std::uint64_t /*flags*/) noexcept {
    auto& queue = static_cast<Queue&>(*handle);
    if (queue.origin.is_inherited()) return refuse_inherited();
    const std::lock_guard guard(queue.watcher.domain->lock);
    if (queue.empty() || queue.front().ok()) return -FI_EAGAIN;
    const EndpointEvent& event = queue.front();
    queue.last_text = std::move(queue.texts.front());
    queue.texts.pop_front();
    ++queue.head;

    entry->op_context = event.context;
    entry->flags = flags_of(event);
    entry->len = entry->data = entry->tag = entry->olen = 0;
    entry->buf = nullptr;
    entry->err = error_of(event);
    entry->prov_errno = static_cast<int>(event.vendor_status);
    const std::size_t whole = queue.last_text.size() + 1;
    if (entry->err_data_size != 0 && entry->err_data != nullptr) {
        copy_text(queue.last_text, static_cast<char*>(entry->err_data), entry->err_data_size);
        entry->err_data_size = std::min(entry->err_data_size, whole);
    } else {
        entry->err_data = queue.last_text.data();
        entry->err_data_size = whole;
    }
    // Since 1.20 the next field is src_addr, which older headers and callers lack.
    if (queue.watcher.domain->fabric->api_version >= FI_VERSION(1, 20)) {
        const fi_addr_t source = FI_ADDR_NOTAVAIL;
        constexpr std::size_t offset = offsetof(fi_cq_err_entry, err_data_size) + sizeof(std::size_t);
        std::memcpy(reinterpret_cast<char*>(entry) + offset, &source, sizeof source);
    }
    return 1;
}

int signal_queue(fid_cq* handle) noexcept {
    auto& queue = static_cast<Queue&>(*handle);
    if (queue.origin.is_inherited()) return refuse_inherited();
    if (queue.watcher.descriptor() < 0) return refuse(FI_ENOSYS, "this queue was opened with FI_WAIT_NONE");
    queue.signalled = true;
    queue.watcher.ring();
    return 0;
}

fi_ops queue_basics = basic_operations<Queue>(unsupported, control_waiting<Queue>);

fi_ops_cq queue_operations{
    .size = sizeof(fi_ops_cq),
    .read = [](fid_cq* queue, void* buffer, std::size_t count) { return read_entries(queue, buffer, count, nullptr); },
    .readfrom = read_entries,
    .readerr = read_error,
    .sread = [](fid_cq* queue, void* buffer, std::size_t count, const void* threshold,
                int timeout) { return wait_for_entries(queue, buffer, count, nullptr, threshold, timeout); },
    .sreadfrom = wait_for_entries,
    .signal = signal_queue,
    .strerror =
        [](fid_cq*, int, const void* text, char* buffer, std::size_t size) {
            return copy_text(
                text != nullptr ? static_cast<const char*>(text) : "a transfer failed; pass err_data for why", buffer,
                size);
        },
};

using Field = std::uint64_t OperationCount::*;

template <Field Which>
std::uint64_t read_counter(fid_cntr* handle) noexcept {
    auto& counter = static_cast<Counter&>(*handle);
    if (counter.origin.is_inherited()) return refuse_inherited(), 0;
    const std::lock_guard guard(counter.watcher.domain->lock);
    std::uint64_t value = 0;
    // There is no way to report a failure but the log.
    guarded([&] {
        counter.watcher.drive();
        value = counter.value().*Which;
        return 0;
    });
    return value;
}

template <Field Which, bool Sets>
int change_counter(fid_cntr* handle, std::uint64_t amount) noexcept {
    return guarded([&] {
        using Of = detail::EfaCounter::Of;
        constexpr Of which = Which == &OperationCount::succeeded ? Of::successes : Of::errors;
        auto& counter = static_cast<Counter&>(*handle);
        if (counter.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(counter.watcher.domain->lock);
        if (counter.is_all_on_device) {
            Sets ? counter.on_device->set(which, amount) : counter.on_device->add(which, amount);
        } else {
            counter.offset.*Which += Sets ? amount - counter.value().*Which : amount;
        }
        counter.watcher.wake();
        return 0;
    });
}

int wait_for_counter(fid_cntr* handle, std::uint64_t threshold, int timeout) noexcept {
    return guarded([&] {
        auto& counter = static_cast<Counter&>(*handle);
        if (counter.origin.is_inherited()) return refuse_inherited();
        std::unique_lock lock(counter.watcher.domain->lock);
        const std::uint64_t failed = counter.value().failed;
        const auto reached = [&] { return counter.value().succeeded >= threshold; };
        if (!counter.watcher.wait(lock, timeout, [&] { return reached() || counter.value().failed != failed; })) {
            return -FI_ETIMEDOUT;
        }
        return reached() ? 0 : -FI_EAVAIL;
    });
}

fi_ops counter_basics = basic_operations<Counter>(unsupported, control_waiting<Counter>);

fi_ops_cntr counter_operations{
    .size = sizeof(fi_ops_cntr),
    .read = read_counter<&OperationCount::succeeded>,
    .readerr = read_counter<&OperationCount::failed>,
    .add = change_counter<&OperationCount::succeeded, false>,
    .set = change_counter<&OperationCount::succeeded, true>,
    .wait = wait_for_counter,
    .adderr = change_counter<&OperationCount::failed, false>,
    .seterr = change_counter<&OperationCount::failed, true>,
};

std::size_t size_of(fi_cq_format format) {
    switch (format) {
        case FI_CQ_FORMAT_UNSPEC:
        case FI_CQ_FORMAT_CONTEXT: return sizeof(fi_cq_entry);
        case FI_CQ_FORMAT_MSG: return sizeof(fi_cq_msg_entry);
        case FI_CQ_FORMAT_DATA: return sizeof(fi_cq_data_entry);
        case FI_CQ_FORMAT_TAGGED: return sizeof(fi_cq_tagged_entry);
    }
    throw Error("fi_cq_open", EINVAL, "there is no such format");
}

[[gnu::cold, gnu::noinline]] void explain(Queue& queue, const Endpoint& endpoint, const EndpointEvent& event) {
    queue.texts.push_back(endpoint.describe(event).substr(0, max_error_text - 1));
}

}  // namespace

Watcher::Watcher(Domain& parent, bool can_wait) : domain(parent) {
    if (parent.origin.is_inherited()) detail::fail_inherited("domain");
    if (!can_wait) return;
    bell_ = detail::make_bell();
    poller_ = detail::make_poller({bell_.get()});
}

void Watcher::watch(Port& port) {
    if (std::ranges::count(ports_, &port) != 0) return;
    ports_.reserve(ports_.size() + 1);
    if (descriptor() >= 0) detail::add_source(poller_, port.endpoint.descriptor());
    ports_.push_back(&port);
    wake();  // A sleeper must arm the new one too.
}

void Watcher::forget(Port& port) noexcept {
    if (std::erase(ports_, &port) == 0 || descriptor() < 0) return;
    epoll_ctl(descriptor(), EPOLL_CTL_DEL, port.endpoint.descriptor(), nullptr);
}

void Watcher::drive() {
    for (Port* port : ports_) port->drive();
}

// Arming clears an endpoint's descriptor, on which another queue may sleep. Draining it then rings that one's bell.
void Watcher::arm() {
    eventfd_t rings = 0;
    eventfd_read(bell_.get(), &rings);
    for (Port* port : ports_) {
        if (port->is_direct) continue;
        port->attempt([&] { port->endpoint.arm(); });
        while (port->drive()) {
        }
    }
    armed_ = true;
}

void Watcher::ring() const noexcept { eventfd_write(bell_.get(), 1); }

template <class Done>
bool Watcher::wait(std::unique_lock<DomainLock>& lock, int timeout, const Done& done) {
    if (descriptor() < 0) throw Error("wait_obj", ENOSYS, "what is opened with FI_WAIT_NONE cannot be waited on");
    const Clock::time_point start = Clock::now();
    const detail::Deadline deadline(timeout < 0 ? forever : std::chrono::milliseconds(timeout), start);
    for (;;) {
        const Clock::time_point now = Clock::now();
        const bool spins = now - start < detail::spin_time;
        // One thread at a time: arming clears the bell that another would sleep on.
        const bool sleeps = !spins && !has_sleeper_ && !must_poll;
        sleeps ? arm() : drive();
        if (done()) return true;
        if (deadline.passed(now)) return false;
        has_sleeper_ |= sleeps;
        lock.unlock();
        if (sleeps) detail::sleep_on({descriptor()}, deadline);
        if (!sleeps && !spins) nanosleep(&nap, nullptr);
        lock.lock();
        if (sleeps) has_sleeper_ = false;
    }
}

Queue::Queue(Domain& domain, const fi_cq_attr& attributes, void* context)
    : Object(FI_CLASS_CQ, queue_basics, context),
      watcher(domain, can_wait(attributes.wait_obj)),
      entry_size(size_of(attributes.format)),
      events(64) {
    ops = &queue_operations;
}

void Queue::grow() {
    std::vector<EndpointEvent> larger(2 * events.size());
    for (std::size_t i = head; i != tail; ++i) larger[i & (larger.size() - 1)] = events[i & (events.size() - 1)];
    events = std::move(larger);
}

Counter::Counter(Domain& domain, const fi_cntr_attr& attributes, void* context)
    : Object(FI_CLASS_CNTR, counter_basics, context), watcher(domain, can_wait(attributes.wait_obj)) {
    ops = &counter_operations;
}

OperationCount Counter::value() const {
    OperationCount sum = offset;
    if (on_device) {
        sum.succeeded += on_device->read(detail::EfaCounter::Of::successes);
        sum.failed += on_device->read(detail::EfaCounter::Of::errors);
    }
    for (const auto& [endpoint, kind] : sources) {
        const OperationCount count = endpoint->count(kind);
        sum.succeeded += count.succeeded;
        sum.failed += count.failed;
    }
    return sum;
}

bool Port::drive() {
    if (is_direct) return false;
    std::size_t count = 0;
    attempt([&] { count = endpoint.poll(batch); });
    for (EndpointEvent& event : std::span(batch).first(count)) {
        const bool arrived = event.kind == OperationKind::receive || event.kind == OperationKind::remote_write;
        Queue* queue = (arrived ? receive : transmit).queue.get();
        if (queue == nullptr) continue;
        if (!event.ok()) [[unlikely]]
            explain(*queue, endpoint, event);
        if (arrived) event.length += prefix;
        queue->push(event);
    }
    for (Tally& tally : tallies) {
        const OperationCount now = endpoint.count(tally.kind);
        const std::uint64_t ended = now.succeeded + now.failed;
        if (std::exchange(tally.ended, ended) != ended) tally.counter->watcher.wake();
    }
    return count == batch.size();
}

void Port::report_failure(const Error& error) {
    if (std::exchange(has_failed, true)) return;
    const std::string text = to_string(endpoint.address()) + ": " + error.what();
    for (const Side* side : {&transmit, &receive}) {
        if (!side->queue || (side == &receive && receive.queue.get() == transmit.queue.get())) continue;
        side->queue->texts.push_back(text.substr(0, max_error_text - 1));
        side->queue->push({.status = Status::fatal_error});
    }
    for (auto tally = tallies.begin(); tally != tallies.end(); ++tally) {
        const auto is_same = [&](const Tally& other) { return other.counter.get() == tally->counter.get(); };
        if (std::any_of(tallies.begin(), tally, is_same)) continue;
        ++tally->counter->offset.failed;
        tally->counter->watcher.wake();
    }
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** result, void* context) noexcept {
    return guarded([&] {
        if (attributes == nullptr) return refuse(FI_EINVAL, "fi_cq_open needs attributes");
        if ((attributes->flags & ~FI_AFFINITY) != 0) return refuse(FI_EBADFLAGS, "a queue takes only FI_AFFINITY");
        *result = std::make_unique<Queue>(static_cast<Domain&>(*domain), *attributes, context).release();
        if (attributes->format == FI_CQ_FORMAT_UNSPEC) attributes->format = FI_CQ_FORMAT_CONTEXT;
        return 0;
    });
}

int open_counter(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** result, void* context) noexcept {
    return guarded([&] {
        if (attributes == nullptr || attributes->flags != 0) return refuse(FI_EINVAL, "a counter takes no flags");
        if (attributes->events != FI_CNTR_EVENTS_COMP) return refuse(FI_ENOSYS, "a counter counts only completions");
        *result = std::make_unique<Counter>(static_cast<Domain&>(*domain), *attributes, context).release();
        return 0;
    });
}

int try_wait(fid* object) {
    const bool is_queue = object->fclass == FI_CLASS_CQ;
    if (!is_queue && object->fclass != FI_CLASS_CNTR) return refuse(FI_EINVAL, "this is no queue or counter");
    Watcher& watcher = is_queue ? from<Queue>(object).watcher : from<Counter>(object).watcher;
    if (watcher.domain->origin.is_inherited()) return refuse_inherited();
    if (watcher.descriptor() < 0) return refuse(FI_EINVAL, "this was opened with FI_WAIT_NONE");
    const std::lock_guard guard(watcher.domain->lock);
    watcher.arm();
    if (is_queue) return from<Queue>(object).empty() ? 0 : -FI_EAGAIN;
    auto& counter = from<Counter>(object);
    const OperationCount now = counter.value();
    const std::uint64_t ended = now.succeeded + now.failed;
    return std::exchange(counter.seen, ended) == ended && !watcher.must_poll ? 0 : -FI_EAGAIN;
}

}  // namespace anyverbs::provider
