// The hot path: posting work, and polling for its completions.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <memory_resource>

#include "work.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;
using Requests =
    Typed<nb::detail::const_name("Work | Receive | collections.abc.Iterable[Work] | "
                                 "collections.abc.Iterable[Receive]")>;

struct WorkQueueBase : Holder {};
struct CompletionQueueBase : Holder {};

struct HeldCompletion {
    Completion completion;
    Ref id;

    int traverse(visitproc visit, void* argument) const { return id.traverse(visit, argument); }
};

PyTypeObject* work_type = nullptr;
PyTypeObject* receive_type = nullptr;
PyTypeObject* completion_type = nullptr;

template <class Held>
const Held& held_by(PyObject* object) {
    if (Py_TYPE(object) != (std::is_same_v<Held, HeldWork> ? work_type : receive_type) || !nb::inst_ready(object)) {
        throw_wrong_type("each request", object, "a Work, or else each a Receive");
    }
    return *nb::inst_ptr<Held>(object);
}

Ledger::Tag prepare(Ledger& ledger, PyObject* object, Work& work) {
    const auto& held = held_by<HeldWork>(object);
    const auto tag = ledger.enter(object, held, held.ending());
    (work = held.work).id(tag);
    return tag;
}

Ledger::Tag prepare(Ledger& ledger, PyObject* object, Receive& receive) {
    const auto& held = held_by<HeldReceive>(object);
    const auto tag = ledger.enter(object, held, Ledger::Ending::by_itself);
    receive = Receive(held.into, tag);
    return tag;
}

[[noreturn, gnu::cold]] void throw_refusal(const Posted& posted) {
    try {
        posted.check();
    } catch (const Error& error) {
        const nb::object exception = to_exception(error);
        exception.attr("posted") = posted.count;
        PyErr_SetObject(exception.type().ptr(), exception.ptr());
    }
    nb::raise_python_error();
}

// An invalidation waits for peers that are using the key. Meanwhile other threads may post, close or reset.
[[gnu::noinline]] void post_invalidating(Holder& holder, std::vector<Work> requests) {
    const auto queue = holder.as<QueuePair>();
    const Posted posted = may_wait([&] {
        MayWait::let_go();
        return queue->post(requests);
    });
    if (posted) return;
    for (std::size_t left = requests.size(); left > posted.count && !holder.closed(); --left) {
        holder.ledger().withdraw(requests[left - 1].raw().wr_id);
    }
    throw_refusal(posted);
}

// No Python code runs between the first request and the last withdrawal, so one set of lists serves every thread.
template <class Kind, class Queue>
void post_all(Holder& holder, std::span<PyObject*> objects) {
    static std::vector<Kind> requests;
    static std::vector<Ledger::Tag> tags;
    Queue& queue = holder.peek<Queue>();
    Ledger& ledger = holder.ledger();
    if (requests.size() < objects.size()) [[unlikely]] {
        tags.resize(objects.size());
        requests.resize(objects.size());
    }
    std::size_t entered = 0;
    const auto keep_only = [&](std::size_t count) {
        while (entered > count) ledger.withdraw(tags[--entered]);
    };
    try {
        for (; entered < objects.size(); ++entered)
            tags[entered] = prepare(ledger, objects[entered], requests[entered]);
    } catch (...) {
        keep_only(0);
        throw;
    }
    if constexpr (std::is_same_v<Kind, Work>) {
        const std::span batch(requests.data(), entered);
        if (std::ranges::any_of(batch, [](const Work& work) { return work.raw().opcode == IBV_WR_LOCAL_INV; }))
            [[unlikely]]
            return post_invalidating(holder, {batch.begin(), batch.end()});
    }
    const Posted posted = entered == 1 ? queue.post(requests[0]) : queue.post(std::span(requests.data(), entered));
    if (posted) [[likely]]
        return;
    keep_only(posted.count);
    throw_refusal(posted);
}

void post_each(WorkQueueBase& self, std::span<PyObject*> objects) {
    if (self.is<SharedReceiveQueue>()) return post_all<Receive, SharedReceiveQueue>(self, objects);
    if (self.is<ethernet::WorkQueue>()) return post_all<Receive, ethernet::WorkQueue>(self, objects);
    if (!objects.empty() && Py_TYPE(objects[0]) == receive_type) return post_all<Receive, QueuePair>(self, objects);
    post_all<Work, QueuePair>(self, objects);
}

void post(WorkQueueBase& self, const Requests& given) {
    PyObject* one = given.ptr();
    if (Py_TYPE(one) == work_type || Py_TYPE(one) == receive_type) return post_each(self, {&one, 1});
    const bool listed = PyList_CheckExact(one) || PyTuple_CheckExact(one);
    const nb::tuple all(listed ? nb::borrow(one) : call_hook("list_requests", nb::make_tuple(given)));
    // The stable ABI does not show a sequence's own array.
    std::array<PyObject*, 256> room;
    std::pmr::monotonic_buffer_resource memory(room.data(), sizeof room);
    std::pmr::vector<PyObject*> objects(&memory);
    objects.reserve(all.size());
    for (const nb::handle item : all) objects.push_back(item.ptr());
    post_each(self, objects);
}

nb::typed<nb::list, HeldCompletion> poll(const CompletionQueueBase& self, const Integer& most) {
    Py_ssize_t limit = 0;
    if (!nb::try_cast(most, limit)) limit = to<Py_ssize_t>(most, "limit");
    if (limit < 1) throw invalid("poll", fmt::format("the limit is {}, but must be at least 1", limit));
    std::array<Completion, 64> found;
    nb::list result;
    self.require_open();
    // Settling can run code that closes the queue, and an error must not take the place of completions.
    while (limit > 0 && !self.closed()) {
        const std::size_t room = std::min<std::size_t>(limit, found.size());
        const int count = self.peek<CompletionQueue>().poll({found.data(), room});
        if (count < 0 && result.empty()) throw Error("ibv_poll_cq", EIO, "the queue is broken. Did it overrun?");
        for (int i = 0; i < count; ++i) {
            Ref id = found[i].is_last() ? Ledger::settle(found[i].id()) : Ref(Ledger::id_of(found[i].id()));
            const nb::object object = nb::inst_alloc(completion_type);
            new (nb::inst_ptr<HeldCompletion>(object)) HeldCompletion{found[i], std::move(id)};
            nb::inst_mark_ready(object);
            result.append(object);
        }
        limit = std::cmp_less(count, room) ? 0 : limit - count;
    }
    return result;
}

MaybeInteger or_none(std::optional<std::uint32_t> value) {
    return MaybeInteger(value ? nb::object(nb::int_(*value)) : nb::object(nb::none()));
}

Typed<nb::detail::const_name("typing.Self")> check(nb::pointer_and_handle<HeldCompletion> self) {
    try {
        self.p->completion.check();
    } catch (const Error& error) {
        raise_work_error(error, self.p->id.or_none());
    }
    return {self.h, nb::detail::borrow_t{}};
}

}  // namespace

nb::object settled(const Completion& completion) {
    return nb::cast(HeldCompletion{completion, Ledger::settle(completion.id())});
}

void bind_posting(nb::module_& module) {
    using Self = const HeldCompletion&;
    using StatusName = Typed<nb::detail::const_name("anyverbs.Status")>;
    using OpcodeName = Typed<nb::detail::const_name("anyverbs.Opcode")>;
    nb::class_<HeldCompletion>(module, "Completion", nb::is_final(), nb::pooled(), collectable<HeldCompletion>(),
                               "How a request ended. Of a failure, only id, status and queue_pair mean anything.")
        .def_prop_ro(
            "id", [](Self self) { return self.id.or_none(); },
            "The request's id; None if its queue was closed or reset before this was polled.")
        .def_prop_ro(
            "ok", [](Self self) { return self.completion.ok(); }, "Whether it succeeded.")
        .def_prop_ro(
            "status",
            [](Self self) {
                return StatusName(call_hook("Status", nb::make_tuple(int{self.completion.raw().status})));
            },
            "How it ended.")
        .def_prop_ro(
            "opcode",
            [](Self self) {
                return OpcodeName(call_hook("Opcode", nb::make_tuple(int{self.completion.raw().opcode})));
            },
            "What it was.")
        .def_prop_ro(
            "length", [](Self self) { return self.completion.length(); },
            "The bytes received or read. On UD this counts the 40 of the header.")
        .def_prop_ro(
            "immediate", [](Self self) { return or_none(self.completion.immediate()); },
            "The 32 bits that the peer's work carried, if any.")
        .def_prop_ro(
            "invalidated_key", [](Self self) { return or_none(self.completion.invalidated_key()); },
            "The key that the peer's send revoked, if any.")
        .def_prop_ro(
            "queue_pair", [](Self self) { return self.completion.queue_pair(); }, "The number of the local queue pair.")
        .def_prop_ro(
            "source", [](Self self) { return self.completion.source(); }, "The number of a datagram's sender.")
        .def_prop_ro(
            "source_lid", [](Self self) { return self.completion.raw().slid; },
            "The LID of a datagram's sender; on EFA, its efa.handle_number().")
        .def_prop_ro(
            "vendor_error", [](Self self) { return self.completion.raw().vendor_err; },
            "The device's own code for a failure.")
        .def_prop_ro(
            "checksums_ok", [](Self self) { return self.completion.checksums_ok(); },
            "Of a raw packet: whether it is IPv4 with TCP or UDP, and the device has found both checksums right.")
        .def_prop_ro(
            "tag", [](Self self) { return or_none(self.completion.tag()); },
            "Of a raw packet, on a queue with `frames`: the tag of its flow, or 0. Otherwise None.")
        .def_prop_ro(
            "vlan", [](Self self) { return or_none(self.completion.vlan()); },
            "Of a raw packet, on a queue with `frames`: the VLAN tag that has been stripped, or 0. Otherwise None.")
        .def_prop_ro(
            "offset", [](Self self) { return self.completion.offset(); },
            "Where the frame begins in a multi-packet receive.")
        .def_prop_ro(
            "is_last", [](Self self) { return self.completion.is_last(); },
            "False while its multi-packet receive will take more frames. The last completion may have the length 0.")
        .def("check", check, "Returns itself, or raises WorkError, with the cause, if the work failed.")
        .def("__repr__",
             [](nb::handle self) { return nb::str(call_hook("describe_completion", nb::make_tuple(self))); });

    work_type = reinterpret_cast<PyTypeObject*>(nb::type<HeldWork>().ptr());
    receive_type = reinterpret_cast<PyTypeObject*>(nb::type<HeldReceive>().ptr());
    completion_type = reinterpret_cast<PyTypeObject*>(nb::type<HeldCompletion>().ptr());

    derived_class<WorkQueueBase>(module, "WorkQueueBase")
        .def("post", post, "requests"_a.none(),
             "Posts a request, or many with one doorbell. It never waits. All that they use stays alive until they are "
             "known to have ended. If the device refuses one, Error.posted says how many before it were accepted.");
    derived_class<CompletionQueueBase>(module, "CompletionQueueBase")
        .def("poll", poll, "limit"_a.none() = 64,
             "Takes the completions that are there, up to `limit`. It never waits.");

    module.def("reply_to", [](const Holder& domain, Self received, const nb::bytes& header, nb::handle key,
                              nb::handle port) {
        return Holder::of(AddressHandle::reply_to(*domain.as<ProtectionDomain>(), received.completion, bytes_of(header),
                                                  to<std::uint32_t>(key, "key"), to<std::uint8_t>(port, "port")));
    });
}

}  // namespace anyverbs::python
