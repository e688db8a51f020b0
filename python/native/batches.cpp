#include "batches.hpp"

#include <fmt/core.h>

#include "memory.hpp"

namespace anyverbs::python {
namespace {

using namespace nb::literals;

constexpr const char* registered = "a MemoryRegion or a slice of one, which connection.register() gives";

detail::Extent add_local(Request& request, HeldSlice held) {
    if (request.needs.empty() || request.needs.back().holder != held.source.holder)
        request.needs.push_back(std::move(held.source));
    return {held.range.address, held.range.length, held.range.key, held.writable};
}

std::vector<std::uint64_t> to_numbers(nb::handle list, const char* name) {
    const std::string each = fmt::format("each of {}", name);
    const nb::int_ zero(0);
    std::vector<std::uint64_t> numbers;
    for (const nb::handle number : list) {
        if (PyLong_Check(number.ptr()) && nb::borrow(number) < zero)
            throw invalid(name, fmt::format("it has {}, but pages are numbered from 0", nb::str(number).c_str()));
        numbers.push_back(to<std::uint64_t>(number, each.c_str()));
    }
    return numbers;
}

std::optional<Pages> to_pages(const nb::dict& options) {
    const nb::handle local = item(options, "pages");
    if (!local.is_valid()) return std::nullopt;
    Pages pages{to_numbers(local, "pages")};
    if (const nb::handle remote = item(options, "remote_pages")) pages.remote = to_numbers(remote, "remote_pages");
    if (const nb::handle size = item(options, "page_size")) pages.size = to<std::uint64_t>(size, "page_size");
    return pages;
}

Batch of_tensors(Request& request, nb::handle local, nb::handle description, const nb::dict& options) {
    const Holder& holder = *request.needs.emplace_back(link_to(local, "tensors")).holder;
    std::optional<std::vector<std::string>> names;
    if (const nb::handle given = item(options, "names")) {
        names.emplace();
        for (const nb::handle name : given) names->push_back(to_text(name));
    }
    const std::optional<Pages> pages = to_pages(options);
    return {holder.peek<Tensors>(), RemoteTensors::parse(bytes_of(nb::borrow<nb::bytes>(description))), names, pages};
}

Batch of_pairs(Request& request, nb::handle pairs) {
    Batch batch;
    std::size_t index = 0;
    for (const nb::handle pair : pairs) {
        const auto refuse = [&](const char* part, nb::handle value, const char* wanted) {
            throw_wrong_type(fmt::format("{}piece {}", part, index).c_str(), value, wanted);
        };
        if (!PyTuple_Check(pair.ptr()) && !PyList_Check(pair.ptr())) refuse("", pair, "a pair (local, remote)");
        if (nb::len(pair) != 2) {
            throw nb::type_error(
                fmt::format("piece {} must be a pair (local, remote), and has {} items", index, nb::len(pair)).c_str());
        }
        const nb::object local = pair[0];
        const nb::object remote = pair[1];
        std::optional<HeldSlice> held = to_slice(local);
        if (!held) refuse("the local side of ", local, registered);
        if (!nb::isinstance<RemoteBuffer>(remote)) refuse("the remote side of ", remote, "a RemoteBuffer");
        batch.add(add_local(request, std::move(*held)), nb::cast<RemoteBuffer>(remote));
        ++index;
    }
    return batch;
}

Batch of_one(Request& request, bool writes, nb::handle local, nb::handle remote, const nb::dict& options) {
    std::optional<HeldSlice> held = to_slice(local);
    if (!held) throw_wrong_type(writes ? "source" : "into", local, registered);
    const auto& theirs = argument<RemoteBuffer>(remote, writes ? "target" : "source", "a RemoteBuffer");
    const detail::Extent ours = add_local(request, std::move(*held));
    const std::optional<Pages> pages = to_pages(options);
    return pages ? Batch(ours, theirs, *pages) : Batch(ours, theirs);
}

nb::tuple to_tuple(const std::vector<std::int64_t>& numbers) {
    nb::list list;
    for (const std::int64_t number : numbers) list.append(number);
    return nb::tuple(list);
}

}  // namespace

// The package has checked which options go with which kind, and gives a description of tensors as its bytes.
Batch to_batch(Request& request, bool writes, nb::handle local, nb::handle remote, const nb::dict& options) {
    Batch batch = item(options, "_tensors").is_valid()            ? of_tensors(request, local, remote, options)
                  : PyList_Check(local.ptr()) && remote.is_none() ? of_pairs(request, local)
                                                                  : of_one(request, writes, local, remote, options);
    if (const nb::handle message = item(options, "notify")) batch.notify(Pin(message, Pin::Need::read).bytes);
    request.id = Ref(item(options, "id"));
    return batch;
}

void bind_tensors(nb::module_& module) {
    module.def("create_tensors", [] { return Holder::of(share_waiting(Tensors()), nullptr); });
    module.def(
        "add_tensor",
        [](Holder& owner, const Holder& domain, nb::handle name, nb::handle buffer, nb::handle type,
           nb::handle access) {
            auto [region, pin] = register_buffer(*domain.as<ProtectionDomain>(), buffer, access);
            if ((region.access() & remote_rights) != Access::none) owner.close_at_once();
            RemoteTensor own = pin->describe();
            owner.peek<Tensors>().add(to_text(name), std::move(region), type.is_none() ? own.type : to_text(type),
                                      std::move(own.shape), std::move(own.strides));
        },
        "tensors"_a, "domain"_a, "name"_a, "buffer"_a.none(), "type"_a.none(), "access"_a.none());
    module.def("describe_tensors",
               [](const Holder& owner) { return to_bytes(owner.peek<Tensors>().remote().serialize()); });
    module.def("parse_tensors", [](const nb::bytes& description) {
        nb::list found;
        for (const RemoteTensor& tensor : RemoteTensors::parse(bytes_of(description)).tensors) {
            found.append(nb::make_tuple(to_str(tensor.name), to_str(tensor.type), to_tuple(tensor.shape),
                                        to_tuple(tensor.strides), tensor.memory, static_cast<unsigned>(tensor.access)));
        }
        return Any(found);
    });
}

}  // namespace anyverbs::python
