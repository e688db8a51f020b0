#include "memory.hpp"

#include <fmt/core.h>

namespace anyverbs::python {
namespace {

using namespace nb::literals;
using Registration = anyverbs::MemoryRegion;

constexpr Access writing_rights = Access::local_write | Access::remote_write | Access::remote_atomic;

// What a memoryview is a view of.
struct Mapping {
    std::shared_ptr<const void> keep;
    MutableBytes bytes;
    bool writable;
};

int export_mapping(PyObject* self, Py_buffer* view, int flags) {
    const Mapping mapping = nb::inst_ready(self) ? *nb::inst_ptr<Mapping>(self) : Mapping{};
    return PyBuffer_FillInfo(view, self, mapping.bytes.data(), std::ssize(mapping.bytes), !mapping.writable, flags);
}

Holder hold(Registration made, void* start, bool writable = true) {
    const auto owned = share_waiting(std::move(made));
    const MemoryRegion region{owned->keep(),      owned,          start, writable, owned->remote(),
                              owned->raw()->lkey, owned->access()};
    Holder holder = Holder::of(share_waiting(region), owned->raw());
    if ((owned->access() & remote_rights) != Access::none) holder.close_at_once();
    return holder;
}

Holder hold_buffer(const Holder& domain, nb::handle buffer, nb::handle access) {
    auto [made, pin] = register_buffer(*domain.as<ProtectionDomain>(), buffer, access);
    return hold(std::move(made), pin->on_host ? pin->bytes.data() : nullptr, pin->writable);
}

Holder allocate_region(const Holder& owner, nb::handle size, Access access) {
    const auto domain = owner.as<ProtectionDomain>();
    const auto bytes = to<std::size_t>(size, "size");
    Registration made;
    {
        const WithoutGil pinning_pages;
        made = Registration::allocate(*domain, bytes, access);
    }
    void* start = made.as().data();
    return hold(std::move(made), start);
}

Holder allocate_block(const Holder& owner, nb::handle wanted, Access access) {
    const auto pool = owner.as<MemoryPool>();
    const std::size_t size = to_unsigned(wanted, "size", PTRDIFF_MAX);
    if (size == 0) throw invalid("size", "a buffer needs at least 1 byte");
    const MemoryRegion region = may_wait([&] {
        void* start = pool->raw()->allocate(size);
        const std::shared_ptr<void> block(
            start, [from = pool->raw(), size](void* used) { may_wait([&] { from->deallocate(used, size); }); });
        return MemoryRegion{block, nullptr, start, true, pool->remote({start, size}), pool->slice({start, 1}).key,
                            access};
    });
    return Holder::of(std::make_shared<MemoryRegion>(region), nullptr);
}

RemoteBuffer part_of(const RemoteBuffer& whole, nb::handle offset, nb::handle length) {
    return whole.slice(to<std::uint64_t>(offset, "offset"),
                       length.is_none() ? rest : to_unsigned(length, "length", rest - 1));
}

// As a memoryview is sliced.
RemoteBuffer part_at(const RemoteBuffer& whole, nb::handle index) {
    if (PySlice_Check(index.ptr()) == 0) throw_wrong_type("the index", index, "a slice of bytes, such as [0:8]");
    const auto [start, stop, step, length] =
        nb::borrow<nb::slice>(index).compute(std::min<std::uint64_t>(whole.length, PY_SSIZE_T_MAX));
    if (step != 1) throw invalid("slice", fmt::format("its step is {}, and must be 1", step));
    return whole.slice(start, length);
}

HeldSlice with_range(const HeldSlice& held, const RemoteBuffer& range) {
    return {range, {Ref(held.source.object.get()), held.source.holder}, held.writable};
}

Mapping mapping_of(const Holder& owner, const std::optional<RemoteBuffer>& part = {}) {
    const MemoryRegion* region = owner.is<MemoryRegion>() ? &owner.peek<MemoryRegion>() : nullptr;
    if (region == nullptr || (region->start == nullptr && region->remote.length != 0))
        throw Error("MemoryRegion.memory", EFAULT, "the CPU cannot address this region");
    const RemoteBuffer range = part.value_or(region->remote);
    static std::byte nothing;
    std::byte* start = range.length != 0
                           ? static_cast<std::byte*>(region->start) + (range.address - region->remote.address)
                           : &nothing;
    return {region->keep, {start, range.length}, region->writable};
}

// NumPy releases the view at once, and keeps only the exporter. So the memory must last as long as that, closed or not.
int export_part(Holder& region, const std::optional<RemoteBuffer>& part, Py_buffer* view, int flags) {
    const Mapping mapping = mapping_of(region, part);
    region.keep_for_life(mapping.keep);
    return export_mapping(nb::cast(mapping).ptr(), view, flags);
}

template <class T>
int export_memory(PyObject* self, Py_buffer* view, int flags) try {
    view->obj = nullptr;
    if (!nb::inst_ready(self)) throw Error("MemoryRegion", EBADF, "it was never opened");
    T& exporter = *nb::inst_ptr<T>(self);
    if constexpr (std::is_same_v<T, HeldSlice>) {
        return export_part(*exporter.source.holder, exporter.range, view, flags);
    } else {
        return export_part(exporter, std::nullopt, view, flags);
    }
} catch (const Error& error) {
    const nb::object exception = to_exception(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    return -1;
}

using Index = Typed<nb::detail::const_name("builtins.slice")>;

RemoteBuffer locally(const MemoryRegion& region) {
    return {region.remote.address, region.remote.length, region.local_key};
}

struct RegionBase : Holder {};

void bind_values(nb::module_& module) {
    nb::class_<RemoteBuffer>(module, "RemoteBuffer", nb::is_final(),
                             "What a peer needs to read or write some memory. It is a plain value: send it through a "
                             "Connection, pickle it, or take bytes() of it.")
        .def(
            "__init__",
            [](RemoteBuffer* self, const Integer& address, const Integer& length, const Integer& key) {
                new (self) RemoteBuffer{to<std::uint64_t>(address, "address"), to<std::uint64_t>(length, "length"),
                                        to<std::uint32_t>(key, "key")};
            },
            "address"_a.none(), "length"_a.none(), "key"_a.none())
        .def_ro("address", &RemoteBuffer::address, "Of its first byte, at the peer.")
        .def_ro("length", &RemoteBuffer::length, "In bytes.")
        .def_ro("key", &RemoteBuffer::key, "The rkey.")
        .def(
            "slice",
            [](const RemoteBuffer& self, const Integer& offset, const Integer& length) {
                return part_of(self, offset, length);
            },
            "offset"_a.none() = 0, "length"_a = nb::none(), "A part of it, in bytes; by default up to the end.")
        .def_static(
            "from_bytes",
            [](const Typed<nb::detail::const_name("anyverbs.Buffer")>& data) {
                if (PyObject_CheckBuffer(data.ptr()) == 0 && !nb::hasattr(data, "__dlpack__"))
                    throw_wrong_type("data", data, "bytes");
                return RemoteBuffer::parse(Pin(data, Pin::Need::read).bytes);
            },
            "data"_a.none(), "The inverse of bytes(), which gives the same 24 bytes on every machine.")
        .def("__getitem__", [](const RemoteBuffer& self, const Index& index) { return part_at(self, index); })
        .def("__len__", [](const RemoteBuffer& self) { return self.length; })
        .def("__bool__", [](const RemoteBuffer&) { return true; })
        .def("__bytes__", [](const RemoteBuffer& self) { return to_bytes(self.serialize()); })
        .def(
            "__eq__", [](const RemoteBuffer& self, const RemoteBuffer& other) { return self == other; },
            nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
        .def("__hash__", [](const RemoteBuffer& self) { return (self.address ^ self.length << 20) + self.key; })
        .def(
            "__reduce__",
            [](nb::pointer_and_handle<RemoteBuffer> self) {
                return Any(nb::make_tuple(self.h.type(), nb::make_tuple(self.p->address, self.p->length, self.p->key)));
            })
        .def("__repr__", [](const RemoteBuffer& self) {
            return to_str(
                fmt::format("RemoteBuffer(address={:#x}, length={}, key={:#x})", self.address, self.length, self.key));
        });

    static const PyType_Slot slots[] = {collectable<HeldSlice>().value[0],
                                        {Py_bf_getbuffer, reinterpret_cast<void*>(export_memory<HeldSlice>)},
                                        {0, nullptr}};
    nb::class_<HeldSlice>(module, "Slice", nb::is_final(), nb::pooled(), nb::type_slots(slots),
                          "A part of a MemoryRegion. It keeps the region alive.")
        .def_prop_ro(
            "address", [](const HeldSlice& self) { return self.range.address; }, "Of its first byte.")
        .def_prop_ro(
            "length", [](const HeldSlice& self) { return self.range.length; }, "In bytes.")
        .def_prop_ro(
            "key", [](const HeldSlice& self) { return self.range.key; }, "The lkey.")
        .def(
            "slice",
            [](const HeldSlice& self, const Integer& offset, const Integer& length) {
                return with_range(self, part_of(self.range, offset, length));
            },
            "offset"_a.none() = 0, "length"_a = nb::none(), "A part of it, in bytes; by default up to the end.")
        .def("__getitem__",
             [](const HeldSlice& self, const Index& index) { return with_range(self, part_at(self.range, index)); })
        .def("__len__", [](const HeldSlice& self) { return self.range.length; })
        .def("__bool__", [](const HeldSlice&) { return true; })
        .def("__repr__", [](const HeldSlice& self) {
            const auto [address, length, key] = self.range;
            return to_str(fmt::format("<Slice address={:#x} length={} key={:#x}>", address, length, key));
        });
}

HeldSlice slice_of_region(nb::pointer_and_handle<RegionBase> self, const auto& cut) {
    const auto region = self.p->as<MemoryRegion>();
    return {cut(locally(*region)), {Ref(self.h), self.p}, has(region->access, Access::local_write)};
}

void bind_regions(nb::module_& module) {
    static const PyType_Slot exporter[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_mapping)}, {0, nullptr}};
    nb::class_<Mapping>(module, "_Mapping", nb::type_slots(exporter));  // NOLINT(bugprone-unused-raii)

    static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_memory<RegionBase>)},
                                        {0, nullptr}};
    derived_class<RegionBase>(module, "RegionBase", nb::type_slots(slots))
        .def("__getitem__",
             [](nb::pointer_and_handle<RegionBase> self, const Index& index) {
                 return slice_of_region(self, [&](const RemoteBuffer& whole) { return part_at(whole, index); });
             })
        .def("__len__", [](const RegionBase& self) { return self.peek<MemoryRegion>().remote.length; })
        .def("__bool__", [](const RegionBase&) { return true; })
        .def(
            "slice",
            [](nb::pointer_and_handle<RegionBase> self, const Integer& offset, const Integer& length) {
                return slice_of_region(self, [&](const RemoteBuffer& whole) { return part_of(whole, offset, length); });
            },
            "offset"_a.none() = 0, "length"_a = nb::none(), "A part of it, in bytes, as the local side of work.")
        .def(
            "remote",
            [](const RegionBase& self, const Integer& offset, const Integer& length) {
                return part_of(self.as<MemoryRegion>()->remote, offset, length);
            },
            "offset"_a.none() = 0, "length"_a = nb::none(), "What a peer needs to reach it, or a part of it.");

    module.def("register", hold_buffer, "domain"_a, "buffer"_a.none(), "access"_a.none());
    module.def("allocate", [](const Holder& owner, nb::handle size, nb::handle access) {
        return (owner.is<MemoryPool>() ? allocate_block : allocate_region)(owner, size, to<Access>(access, "access"));
    });
    module.def("register_device_memory", [](const Holder& domain, const Holder& memory, nb::handle access) {
        return hold(Registration::on_device(*domain.as<ProtectionDomain>(), *memory.as<DeviceMemory>(),
                                            to<Access>(access, "access")),
                    nullptr);
    });
    module.def("register_dmabuf", [](const Holder& domain, int file, nb::handle offset, nb::handle size,
                                     nb::handle address, nb::handle access) {
        return hold(Registration::from_dmabuf(*domain.as<ProtectionDomain>(), file, to<std::uint64_t>(offset, "offset"),
                                              to<std::size_t>(size, "size"), to<std::uint64_t>(address, "address"),
                                              to<Access>(access, "access")),
                    nullptr);
    });
    module.def("region_access", [](const Holder& owner) { return unsigned(owner.as<MemoryRegion>()->access); });
    module.def("region_memory", [](const Holder& owner) { return Any(nb::cast(mapping_of(owner))); });
    module.def("is_writable",
               [](nb::handle buffer) { return Pin(buffer, Pin::Need::read, Pin::Reach::anywhere).writable; });
    module.def("locate", [](const Holder& owner, nb::handle part) {
        const Pin pin(part, Pin::Need::read, Pin::Reach::anywhere);
        const RemoteBuffer whole = owner.as<MemoryRegion>()->remote;
        const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(pin.bytes.data()) - whole.address;
        if (offset > whole.length) {
            throw Error("MemoryRegion", ERANGE, "that buffer is not inside the region. Is it a copy, and not a view?");
        }
        return Any(nb::make_tuple(offset, pin.bytes.size()));
    });
}

}  // namespace

std::pair<Registration, std::shared_ptr<Pin>> register_buffer(const ProtectionDomain& domain, nb::handle buffer,
                                                              nb::handle access) {
    Access rights = access.is_none() ? Access::none : to<Access>(access, "access");
    const bool writes = (rights & writing_rights) != Access::none;
    const auto pin = Pin::lasting(buffer, writes ? Pin::Need::write : Pin::Need::read, Pin::Reach::anywhere);
    if (access.is_none() && pin->writable) rights = Access::local_write;
    try {
        const WithoutGil pinning_pages;
        return {pin->writable ? Registration(domain, pin->bytes, rights, pin)
                              : Registration::read_only(domain, pin->bytes, rights, pin),
                pin};
    } catch (const Error& error) {
        if (pin->on_host || error.code().value() != EFAULT) throw;
        refuse_buffer("unreachable", buffer);
    }
}

Slice HeldSlice::slice() const {
    if (range.length > UINT32_MAX) {
        throw Error(
            "slice", ERANGE,
            fmt::format(
                "{} bytes are more than the {} of one request. Use several, or a Connection's write() or read()",
                range.length, UINT32_MAX));
    }
    return {range.address, static_cast<std::uint32_t>(range.length), range.key};
}

std::optional<HeldSlice> to_slice(nb::handle local) {
    static const nb::handle slice_type = nb::type<HeldSlice>();
    if (local.type().is(slice_type) && nb::inst_ready(local)) {
        const HeldSlice& held = *nb::inst_ptr<HeldSlice>(local);
        held.source.holder->require_open();
        return with_range(held, held.range);
    }
    RegionBase* holder = nullptr;
    if (!nb::try_cast(local, holder, false) || holder == nullptr) return std::nullopt;
    const MemoryRegion& region = holder->peek<MemoryRegion>();
    return HeldSlice{locally(region), {Ref(local), holder}, has(region.access, Access::local_write)};
}

void bind_memory(nb::module_& module) {
    bind_values(module);
    bind_regions(module);
    module.def("create_pool", [](const Holder& domain, nb::handle access) {
        return Holder::of(MemoryPool(*domain.as<ProtectionDomain>(), to<Access>(access, "access")));
    });
    module.def("create_device_memory", [](const Holder& device, nb::handle size) {
        return Holder::of(DeviceMemory(*device.as<Device>(), to<std::size_t>(size, "size")));
    });
    module.def("device_memory_size", [](const Holder& memory) { return memory.as<DeviceMemory>()->size(); });
    module.def("write_device_memory", [](const Holder& memory, nb::handle offset, nb::handle from) {
        memory.as<DeviceMemory>()->write(to<std::size_t>(offset, "offset"), Pin(from, Pin::Need::read).bytes);
    });
    module.def("read_device_memory", [](const Holder& memory, nb::handle offset, nb::handle into) {
        memory.as<DeviceMemory>()->read(to<std::size_t>(offset, "offset"), Pin(into, Pin::Need::write).bytes);
    });
    module.def("create_window", [](const Holder& domain) {
        Holder window = Holder::of(MemoryWindow(*domain.as<ProtectionDomain>()));
        window.close_at_once();
        return window;
    });
    module.def("create_indirect_key", [](const Holder& domain, nb::handle entries) {
        return Holder::of(mlx5::IndirectKey(*domain.as<ProtectionDomain>(), to<std::uint16_t>(entries, "max_entries")));
    });
    module.def("granted", [](const Holder& owner) {
        return owner.is<MemoryWindow>() ? owner.as<MemoryWindow>()->remote() : owner.as<mlx5::IndirectKey>()->remote();
    });
    module.def(
        "key_slice",
        [](nb::pointer_and_handle<Holder> key, nb::handle offset, nb::handle length) {
            const auto indirect = key.p->as<mlx5::IndirectKey>();
            const RemoteBuffer whole{0, indirect->size(), indirect->slice(0, 0).key};
            return HeldSlice{part_of(whole, offset, length), {Ref(key.h), key.p}, true};
        },
        "key"_a, "offset"_a, "length"_a.none());
}

}  // namespace anyverbs::python
