#include "work.hpp"

#include <fmt/core.h>

#include <array>

#include "memory.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;
using Source = Typed<nb::detail::const_name("anyverbs.Local | anyverbs.Buffer")>;
using Local = Typed<nb::detail::const_name("anyverbs.Local")>;
using OnePiece = Typed<nb::detail::const_name("anyverbs.MemoryRegion | Slice")>;
using Destination = Typed<nb::detail::const_name("anyverbs.AddressHandle | int")>;

using Header = Typed<nb::detail::const_name("bytes | bytearray | memoryview")>;
using Remote = Typed<nb::detail::const_name("RemoteBuffer")>;
using Flag = Typed<nb::detail::const_name("bool")>;

enum class Role { source, inlined, destination };

template <class T>
const T& keep(Request& request, T value) {
    const auto kept = std::make_shared<T>(std::move(value));
    request.kept.push_back(kept);
    return *kept;
}

const RemoteBuffer& to_remote(nb::handle value, const char* name) {
    return argument<RemoteBuffer>(value, name, "a RemoteBuffer");
}

bool is_on(nb::handle flag) { return flag.is(Py_True) || (!flag.is(Py_False) && static_cast<bool>(nb::bool_(flag))); }

Slice add_piece(Request& request, nb::handle local, const char* name, Role role) {
    std::optional<HeldSlice> held = to_slice(local);
    if (!held && role == Role::inlined) {
        const auto pin = Pin::lasting(local, Pin::Need::read);
        request.kept.push_back(pin);
        return Slice::unregistered(pin->bytes);
    }
    if (!held) {
        throw nb::type_error(fmt::format("{} must be registered memory, not {}. Pass MemoryRegion(domain, buffer) or a "
                                         "slice of it; a small send or write can have inline=True instead",
                                         name, name_of_type(local))
                                 .c_str());
    }
    if (role == Role::destination && !held->writable) {
        throw Error("work", EFAULT,
                    "the destination is read-only. Register a writable buffer, such as a bytearray or a NumPy array, "
                    "with Access.LOCAL_WRITE");
    }
    if (const Holder& source = *held->source.holder;
        role == Role::inlined && (!source.is<MemoryRegion>() || source.peek<MemoryRegion>().start == nullptr)) {
        throw Error("work", EFAULT,
                    "the CPU copies inline bytes, and cannot read a GPU's memory, a dma-buf, device memory or an "
                    "indirect key. Leave inline=True out");
    }
    request.needs.push_back(std::move(held->source));
    return held->slice();
}

std::vector<Slice> add_list(Request& request, nb::handle locals, const char* name, Role role) {
    std::vector<Slice> slices;
    for (const nb::handle local : nb::tuple(locals)) slices.push_back(add_piece(request, local, name, role));
    return slices;
}

Pieces add_pieces(Request& request, nb::handle local, const char* name, Role role) {
    if (local.is_none()) return {};
    if (!PyList_Check(local.ptr()) && !PyTuple_Check(local.ptr())) return add_piece(request, local, name, role);
    std::vector<Slice> slices = add_list(request, local, name, role);
    // Some devices take a piece of length 0 for 2 GiB.
    std::erase_if(slices, [](const Slice& slice) { return slice.length == 0; });
    return keep(request, std::move(slices));
}

// Two's complement, so that an addend can be negative.
std::uint64_t to_operand(nb::handle value, const char* name) {
    std::int64_t negative = 0;
    if (nb::try_cast(value, negative) && negative < 0) return static_cast<std::uint64_t>(negative);
    return to<std::uint64_t>(value, name);
}

HeldWork finish(HeldWork& held, nb::handle id, nb::handle signaled, nb::handle fenced, nb::handle destination) {
    held.id = Ref(id);
    held.work.signaled(is_on(signaled)).fenced(is_on(fenced));
    if (PyLong_Check(destination.ptr())) {
        held.work.to_shared_queue(to<std::uint32_t>(destination, "to"));
    } else if (!destination.is_none()) {
        held.needs.push_back(link_to(destination, "to"));
        if (!held.needs.back().holder->is<AddressHandle>())
            throw_wrong_type("to", destination, "an AddressHandle or a number");
        held.work.to(held.needs.back().holder->peek<AddressHandle>());
    }
    return std::move(held);
}

void set_delivery(Work& work, nb::handle immediate, const Flag& inlined, const Flag& solicited) {
    if (!immediate.is_none()) work.immediate(to<std::uint32_t>(immediate, "immediate"));
    work.inlined(is_on(inlined)).solicited(is_on(solicited));
}

HeldWork make_send(const Source& source, nb::handle id, const Flag& signaled, const Flag& fenced,
                   const Destination& destination, const Integer& immediate, const Flag& inlined, const Flag& solicited,
                   const Integer& invalidate, const Flag& checksummed, const Header& header, const Integer& mss) {
    HeldWork held;
    held.work = Work::send(add_pieces(held, source, "source", is_on(inlined) ? Role::inlined : Role::source));
    set_delivery(held.work, immediate, inlined, solicited);
    if (!invalidate.is_none()) held.work.invalidating(to<std::uint32_t>(invalidate, "invalidate"));
    held.work.checksummed(is_on(checksummed));
    if (header.is_none() != mss.is_none()) throw invalid("Work.send", "header and mss go together");
    if (!header.is_none()) {
        const auto pin = Pin::lasting(header, Pin::Need::read);
        held.kept.push_back(pin);
        held.work.segmented(pin->bytes, to<std::uint16_t>(mss, "mss"));
    }
    return finish(held, id, signaled, fenced, destination);
}

HeldWork make_write(const Source& source, const Remote& target, nb::handle id, const Flag& signaled, const Flag& fenced,
                    const Destination& destination, const Integer& immediate, const Flag& inlined,
                    const Flag& solicited) {
    HeldWork held;
    held.work = Work::write(add_pieces(held, source, "source", is_on(inlined) ? Role::inlined : Role::source),
                            to_remote(target, "target"));
    set_delivery(held.work, immediate, inlined, solicited);
    return finish(held, id, signaled, fenced, destination);
}

HeldWork make_read(const Local& into, const Remote& source, nb::handle id, const Flag& signaled, const Flag& fenced,
                   const Destination& destination) {
    HeldWork held;
    held.work = Work::read(add_pieces(held, into, "into", Role::destination), to_remote(source, "source"));
    return finish(held, id, signaled, fenced, destination);
}

HeldWork make_fetch_add(const OnePiece& old, const Remote& word, const Integer& addend, nb::handle id,
                        const Flag& signaled, const Flag& fenced, const Destination& destination) {
    HeldWork held;
    held.work = Work::fetch_add(add_piece(held, old, "old", Role::destination), to_remote(word, "word"),
                                to_operand(addend, "addend"));
    return finish(held, id, signaled, fenced, destination);
}

HeldWork make_compare_swap(const OnePiece& old, const Remote& word, const Integer& expected, const Integer& desired,
                           nb::handle id, const Flag& signaled, const Flag& fenced, const Destination& destination) {
    HeldWork held;
    held.work = Work::compare_swap(add_piece(held, old, "old", Role::destination), to_remote(word, "word"),
                                   to_operand(expected, "expected"), to_operand(desired, "desired"));
    return finish(held, id, signaled, fenced, destination);
}

HeldWork make_invalidate(const Integer& key, nb::handle id, const Flag& signaled, const Flag& fenced) {
    HeldWork held;
    held.work = Work::invalidate(to<std::uint32_t>(key, "key"));
    return finish(held, id, signaled, fenced, Py_None);
}

HeldWork make_bind(nb::handle window, nb::handle local, nb::handle access, nb::handle id, nb::handle signaled) {
    HeldWork held;
    const Slice part = add_piece(held, local, "part", Role::source);
    const auto region = held.needs.back().holder->as<MemoryRegion>();
    if (region->registration == nullptr) throw invalid("MemoryWindow.bind", "a buffer of a pool cannot take windows");
    held.needs.push_back(link_to(window, "window"));
    const auto bound = held.needs.back().holder->as<MemoryWindow>();
    const auto rights = to<Access>(access, "access");
    // The window lets go of an earlier region, which may be the end of that.
    held.work = in_turn(
        [&] { return bound->bind(*region->registration, part.address - region->remote.address, part.length, rights); });
    return finish(held, id, signaled, Py_False, Py_None);
}

// With no `skips`, a list layout.
HeldWork make_layout(nb::handle owner, nb::handle locals, nb::handle skips, nb::handle rounds, nb::handle rights,
                     nb::handle id, nb::handle signaled) {
    HeldWork held;
    Link key = link_to(owner, "key");
    const auto access = to<Access>(rights, "access");
    const std::vector<Slice>& slices = keep(held, add_list(held, locals, "each piece", Role::source));
    std::vector<mlx5::Stride> strides;
    for (const nb::handle skip : skips) strides.push_back({slices.at(strides.size()), to<std::uint32_t>(skip, "skip")});
    const auto indirect = key.holder->as<mlx5::IndirectKey>();
    held.work = strides.empty()
                    ? indirect->list(slices, access)
                    : indirect->interleave(keep(held, strides), to<std::uint32_t>(rounds, "rounds"), access);
    std::vector<Link> regions;
    for (const Link& need : held.needs) regions.push_back({Ref(need.object.get()), need.holder});
    key.holder->use(std::move(regions));
    held.needs.push_back(std::move(key));
    return finish(held, id, signaled, Py_False, Py_None);
}

nb::str describe(const Request& request, const char* kind, std::uint64_t length) {
    return nb::str(call_hook("describe_request", nb::make_tuple(kind, length, request.id.or_none())));
}

nb::str describe_work(const HeldWork& held) {
    // By ibv_wr_opcode. What comes after these is a layout, whose list is not one of slices.
    static constexpr std::array kinds{"Work.write",  "Work.write",        "Work.send",      "Work.send",
                                      "Work.read",   "Work.compare_swap", "Work.fetch_add", "Work.invalidate",
                                      "Work (bind)", "Work.send",         "Work.send"};
    const ibv_send_wr& request = held.work.raw();
    if (request.opcode >= kinds.size()) return describe(held, "Work (layout)", 0);
    std::uint64_t length = 0;
    for (const ibv_sge& piece : std::span(request.sg_list, request.num_sge)) length += piece.length;
    return describe(held, kinds[request.opcode], length);
}

}  // namespace

void bind_work(nb::module_& module) {
    const auto id = "id"_a = nb::none();
    const auto signaled = "signaled"_a = true;
    const auto fenced = "fenced"_a = false;
    const auto destination = "to"_a = nb::none();
    const auto immediate = "immediate"_a = nb::none();
    const auto inlined = "inline"_a = false;
    const auto solicited = "solicited"_a = false;

    nb::class_<HeldWork>(module, "Work", nb::is_final(), nb::pooled(), collectable<HeldWork>(), R"(
A request for a send queue. It never changes, so it can be built once and posted many times.

Its local memory is a MemoryRegion, a Slice, or a list of them; with `inline`, any small buffer. The keywords:

id: any object. It comes back as Completion.id.
signaled: if false, success makes no completion, and the work counts as in flight until a later one is polled.
fenced: start only when earlier reads and atomics have finished.
to: the destination of UD, SRD and DC work; for XRC, the number of the peer's shared receive queue.
immediate: 32 bits for the peer's completion. A write that has them consumes a receive.
inline: copy the bytes during the post. The limit is the queue pair's inline_size.
solicited: wake a peer that has armed its queue for solicited work only.)" + 1)
        .def_static("send", make_send, "source"_a = nb::none(), nb::kw_only(), id, signaled, fenced, destination,
                    immediate, inlined, solicited, "invalidate"_a = nb::none(), "checksummed"_a = false,
                    "header"_a = nb::none(), "mss"_a = nb::none(), R"(
A message for the peer's next Receive, or a raw packet. `invalidate` revokes one of the peer's keys.

checksummed: the device fills in the IP, TCP and UDP checksums of a raw packet.
header, mss: `source` is only TCP's payload. The device cuts it into segments of `mss` bytes, and makes their headers
    and checksums from `header`.)" + 1)
        .def_static("write", make_write, "source"_a.none(), "target"_a.none(), nb::kw_only(), id, signaled, fenced,
                    destination, immediate, inlined, solicited, "Copies all of `source` to the start of `target`.")
        .def_static("read", make_read, "into"_a.none(), "source"_a.none(), nb::kw_only(), id, signaled, fenced,
                    destination, "Fills all of `into` from the start of `source`.")
        .def_static("fetch_add", make_fetch_add, "old"_a.none(), "word"_a.none(), "addend"_a.none(), nb::kw_only(), id,
                    signaled, fenced, destination,
                    "Adds to the aligned 8 bytes at `word`, and stores their former value in `old`.")
        .def_static(
            "compare_swap", make_compare_swap, "old"_a.none(), "word"_a.none(), "expected"_a.none(), "desired"_a.none(),
            nb::kw_only(), id, signaled, fenced, destination,
            "Replaces the aligned 8 bytes at `word` if they are `expected`, and stores their former value in `old`.")
        .def_static("invalidate", make_invalidate, "key"_a.none(), nb::kw_only(), id, signaled, fenced,
                    "Revokes the key of a local window or indirect key.")
        .def_prop_ro(
            "id", [](const HeldWork& self) { return self.id.or_none(); }, "What its completion will carry.")
        .def("__repr__", describe_work);

    nb::class_<HeldReceive>(module, "Receive", nb::is_final(), nb::pooled(), collectable<HeldReceive>(),
                            "Room for one message, which can be posted many times. `id` is any object, and comes back "
                            "as Completion.id. On UD the first 40 bytes take the header.")
        .def(
            "__init__",
            [](HeldReceive* self, const Local& into, nb::handle tag) {
                HeldReceive held;
                held.into = add_pieces(held, into, "into", Role::destination);
                held.id = Ref(tag);
                new (self) HeldReceive(std::move(held));
            },
            "into"_a = nb::none(), nb::kw_only(), id)
        .def_prop_ro(
            "id", [](const HeldReceive& self) { return self.id.or_none(); }, "What its completion will carry.")
        .def("__repr__", [](const HeldReceive& self) { return describe(self, "Receive", self.into.length()); });

    module.def("bind_window", make_bind, "window"_a, "local"_a, "access"_a, "id"_a.none(), "signaled"_a);
    module.def("set_layout", make_layout, "key"_a.none(), "pieces"_a, "skips"_a, "rounds"_a, "access"_a, "id"_a.none(),
               "signaled"_a);
}

}  // namespace anyverbs::python
