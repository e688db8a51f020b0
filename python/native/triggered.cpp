// Triggered queues and streams. The GIL is what keeps a queue pair and its lists to one thread at a time.

#include <algorithm>

#include "memory.hpp"
#include "work.hpp"

namespace anyverbs::python {
namespace {

using triggered::Memory;
using Pair = triggered::QueuePair;

// Closing waits for the stream's thread, which may want the GIL.
struct Stream {
    explicit Stream(triggered::Stream made) : stream(std::move(made)) {}
    ~Stream() {
        const WithoutGil joining;
        stream.close();
    }

    triggered::Stream stream;
};

// Work is in its queue pair's ledger from when it is prepared.
struct List {
    struct Prepared {
        Link pair;
        Ledger::Tag tag;
        std::size_t operations = 0;  // How many of the list's must yet run for it to fire.
    };

    ~List() { clear(); }
    void clear() {
        list.clear();
        withdraw_from(0);
        std::exchange(pairs, {});
    }
    void hold(const Holder& pair) {
        const auto held = pair.as<Pair>();
        if (std::ranges::count(pairs, held) == 0) pairs.push_back(held);
    }
    void withdraw_from(std::size_t first) {
        while (unfired.size() > first) {
            const Prepared work = std::move(unfired.back());
            unfired.pop_back();
            if (!work.pair.holder->closed()) work.pair.holder->ledger().withdraw(work.tag);
        }
    }

    triggered::List list;
    std::vector<Prepared> unfired;
    // So that a closed queue pair does not end inside `list`, which needs the GIL and so cannot wait for a peer.
    std::vector<std::shared_ptr<Pair>> pairs;
};

// What a memoryview of a Memory is a view of.
struct View {
    std::shared_ptr<Memory> memory;
};

int export_view(PyObject* self, Py_buffer* view, int flags) {
    const MutableBytes bytes = nb::inst_ready(self) ? nb::inst_ptr<View>(self)->memory->bytes() : MutableBytes();
    return PyBuffer_FillInfo(view, self, bytes.data(), std::ssize(bytes), 0, flags);
}

triggered::CompletionQueue completions_of(const Holder& pair, bool of_sends) {
    return of_sends ? pair.peek<Pair>().sends() : pair.peek<Pair>().receives();
}

template <class Held>
const Held& request_in(nb::handle object, const char* wanted) {
    if (!nb::isinstance<Held>(object) || !nb::inst_ready(object)) throw_wrong_type("each request", object, wanted);
    return *nb::inst_ptr<Held>(object);
}

void prepare_send(const Holder& owner, nb::pointer_and_handle<Holder> pair, const nb::tuple& requests) {
    List& list = owner.peek<List>();
    Pair& queue = pair.p->peek<Pair>();
    list.hold(*pair.p);
    const std::size_t first = list.unfired.size();
    try {
        std::vector<Work> chain;
        for (const nb::handle request : requests) {
            const auto& held = request_in<HeldWork>(request, "a Work");
            const Ledger::Tag tag = pair.p->ledger().enter(request.ptr(), held, held.ending());
            list.unfired.push_back({Link{Ref(pair.h), pair.p}, tag});
            chain.emplace_back(held.work).id(tag);
        }
        const std::size_t operations = list.list.send(queue, chain).operations().size();
        for (List::Prepared& work : std::span(list.unfired).subspan(first)) work.operations = operations;
    } catch (...) {
        list.withdraw_from(first);
        throw;
    }
}

void post_receive(Holder& pair, nb::handle request) {
    Pair& queue = pair.peek<Pair>();
    const auto& held = request_in<HeldReceive>(request, "a Receive");
    const Ledger::Tag tag = pair.ledger().enter(request.ptr(), held, Ledger::Ending::by_itself);
    try {
        queue.receive(held.into, tag);
    } catch (...) {
        pair.ledger().withdraw(tag);
        throw;
    }
}

// False if it came to a wait that must go on.
bool try_run(const Holder& owner) {
    const auto list = owner.as<List>();
    const std::size_t before = list->list.operations().size();
    bool is_done = true;
    try {
        list->list.run(no_wait);
    } catch (const Error& error) {
        if (error.code().value() != ETIMEDOUT) throw;
        is_done = false;
    }
    const std::size_t ran = before - list->list.operations().size();
    for (List::Prepared& work : std::exchange(list->unfired, {})) {
        if (work.operations > ran) list->unfired.push_back({std::move(work.pair), work.tag, work.operations - ran});
    }
    if (is_done) std::exchange(list->pairs, {});
    return is_done;
}

Any take_completions(const Holder& pair, bool of_sends, bool only_awaited, nb::handle most) {
    nb::list result;
    const auto held = pair.as<Pair>();  // Settling can close it.
    triggered::CompletionQueue queue = completions_of(pair, of_sends);
    Completion found{};
    for (auto left = to<std::size_t>(most, "limit"); left != 0; --left) {
        if ((only_awaited ? queue.retire({&found, 1}) : queue.poll({&found, 1})) == 0) break;
        result.append(settled(found));
    }
    return Any(result);
}

void bind_memory_and_queues(nb::module_& module) {
    static const PyType_Slot exporter[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_view)}, {0, nullptr}};
    nb::class_<View>(module, "_TriggeredView", nb::type_slots(exporter));  // NOLINT(bugprone-unused-raii)

    module.def("triggered_faults", [] {
        return Any(nb::make_tuple(to_str(triggered::why_no_cuda()), to_str(triggered::why_no_gdrcopy())));
    });
    module.def("triggered_allocate", [](nb::handle size, int placement) {
        return Holder::of(Memory(to<std::size_t>(size, "size"), triggered::Placement{placement}));
    });
    module.def("triggered_borrow", [](nb::handle buffer) {
        const auto pin = Pin::lasting(buffer, Pin::Need::write, Pin::Reach::anywhere);
        return Holder::of(pin->on_host ? Memory::in_place(pin->bytes, pin)
                                       : Memory::on_gpu(pin->bytes.data(), pin->bytes.size(), pin));
    });
    module.def("triggered_view", [](const Holder& owner) {
        const auto memory = owner.as<Memory>();
        if (memory->bytes().empty()) throw Error("Memory.memory", EFAULT, "the CPU cannot address this memory");
        return Any(nb::cast(View{memory}));
    });
    module.def("triggered_placement", [](const Holder& owner) {
        return static_cast<int>(owner.is<Memory>() ? owner.peek<Memory>().placement() : owner.peek<Pair>().placement());
    });
    module.def("triggered_load", [](const Holder& memory, nb::handle offset) {
        return memory.as<Memory>()->load(to<std::size_t>(offset, "offset"));
    });
    module.def("triggered_store", [](const Holder& memory, nb::handle offset, nb::handle value) {
        memory.as<Memory>()->store(to<std::size_t>(offset, "offset"), to<std::uint32_t>(value, "value"));
    });

    module.def("triggered_create_pair", [](const Holder& owner, nb::handle given, int where) {
        const auto domain = owner.as<ProtectionDomain>();
        const auto xrc = optional_owner<XrcDomain>(item(given, "xrc_domain"), "xrc_domain");
        const QueuePairOptions options = to_queue_pair_options(given);
        const triggered::Placement placement{where};
        return Holder::of(xrc ? Pair(*domain, *xrc, options, placement) : Pair(*domain, options, placement));
    });
    module.def("triggered_address",
               [](const Holder& pair) { return to_bytes(pair.peek<Pair>().address().serialize()); });
    module.def("triggered_state", [](const Holder& pair) { return static_cast<int>(pair.peek<Pair>().state()); });
    module.def("triggered_shared_queue", [](const Holder& pair) { return pair.peek<Pair>().shared_queue(); });
    module.def("triggered_connect", [](const Holder& pair, const nb::bytes& peer) {
        call_waiting<Pair>(pair, &Pair::connect, Address::parse(bytes_of(peer)));
    });
    module.def("triggered_abort", [](const Holder& pair) { call_waiting<Pair>(pair, &Pair::abort); });
    module.def("triggered_reset", [](Holder& pair) {
        const bool keeps_receives = pair.peek<Pair>().options().transport == Transport::xrc_target;
        call_waiting<Pair>(pair, &Pair::reset);
        if (!keeps_receives) pair.ledger().release_all();
    });
    module.def("triggered_receive", post_receive);
    module.def("triggered_take", take_completions);
}

void bind_lists(nb::module_& module) {
    module.def("triggered_create_list", [] {
        const auto list = std::make_shared<List>();
        return Holder::of(list, list.get());
    });
    module.def("triggered_send", prepare_send,
               nb::sig("def triggered_send(arg0: Owner, arg1: Owner, arg2: tuple[object, ...], /) -> None"));
    module.def("triggered_wait", [](const Holder& list, const Holder& pair, bool of_sends) {
        list.peek<List>().hold(pair);
        list.peek<List>().list.wait(completions_of(pair, of_sends));
    });
    module.def("triggered_wait_value", [](const Holder& list, const Holder& memory, nb::handle offset, int condition,
                                          nb::handle value, bool flush) {
        list.as<List>()->list.wait_value(*memory.as<Memory>(), to<std::size_t>(offset, "offset"),
                                         static_cast<triggered::Condition>(condition),
                                         to<std::uint32_t>(value, "value"), flush);
    });
    module.def("triggered_write_value",
               [](const Holder& list, const Holder& memory, nb::handle offset, nb::handle value) {
                   list.as<List>()->list.write_value(*memory.as<Memory>(), to<std::size_t>(offset, "offset"),
                                                     to<std::uint32_t>(value, "value"));
               });
    module.def("triggered_copy", [](const Holder& list, const Holder& memory, nb::handle offset, nb::handle from) {
        list.as<List>()->list.copy(*memory.as<Memory>(), to<std::size_t>(offset, "offset"),
                                   Pin(from, Pin::Need::read).bytes);
    });
    module.def("triggered_fence", [](const Holder& list) { list.peek<List>().list.fence(); });
    module.def("triggered_length", [](const Holder& list) { return list.peek<List>().list.operations().size(); });
    module.def("triggered_clear", [](const Holder& list) { list.as<List>()->clear(); });
    module.def("triggered_try_run", try_run);
}

Holder hold(triggered::Stream made) {
    const void* raw = made.is_cuda() ? made.cuda_handle() : made.raw();
    return Holder::of(std::make_shared<Stream>(std::move(made)), raw);
}

// The function raises nothing, and returns whether it went well.
void launch(const Holder& stream, nb::handle function) {
    stream.as<Stream>()->stream.launch([held = lend(new Ref(function))]() mutable {
        if (Py_IsInitialized() == 0) return;
        bool went_well = false;
        visit_python([&] {
            PyObject* result = PyObject_CallNoArgs(held->get());
            went_well = result == Py_True;
            result != nullptr ? Py_DecRef(result) : PyErr_Clear();
            held.reset();
        });
        if (!went_well) throw Error("Stream.launch", ECANCELED, "an earlier function of this stream raised");
    });
}

void bind_streams(nb::module_& module) {
    keep_visitors_from_forks();
    module.def("triggered_host_stream", [] { return hold(triggered::Stream::host()); });
    module.def("triggered_cuda_stream",
               [](nb::handle gpu) { return hold(triggered::Stream::cuda(to<int>(gpu, "gpu"))); });
    module.def("triggered_borrow_stream", [](nb::handle given) {
        return hold(triggered::Stream::from_cuda(reinterpret_cast<void*>(to<std::uintptr_t>(given, "stream"))));
    });
    module.def("triggered_is_cuda", [](const Holder& stream) { return stream.peek<Stream>().stream.is_cuda(); });
    module.def("triggered_submit", [](const Holder& stream, const Holder& owner) {
        const auto list = owner.as<List>();
        stream.as<Stream>()->stream.submit(list->list);
        const auto fired = std::exchange(list->unfired, {});
        std::exchange(list->pairs, {});
    });
    module.def("triggered_launch", launch);
    module.def("triggered_synchronize", [](const Holder& owner, double seconds) {
        const auto stream = owner.as<Stream>();
        const WithoutGil waiting;
        return stream->stream.try_synchronize(
            std::chrono::duration_cast<Timeout>(std::chrono::duration<double>(seconds)));
    });
    module.def("triggered_address_of", [](const Holder& stream, const Holder& memory) {
        return reinterpret_cast<std::uintptr_t>(stream.peek<Stream>().stream.address_of(memory.peek<Memory>()));
    });
}

}  // namespace

void bind_triggered(nb::module_& module) {
    bind_memory_and_queues(module);
    bind_lists(module);
    bind_streams(module);
}

}  // namespace anyverbs::python
