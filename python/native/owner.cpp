#include "owner.hpp"

#include <cxxabi.h>
#include <fmt/core.h>
#include <nanobind/stl/vector.h>

#include "ledger.hpp"

namespace anyverbs::python {
namespace {

std::string name_of(const std::type_info& type) {
    const std::unique_ptr<char, decltype(&std::free)> text(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                           std::free);
    const std::string name = text != nullptr ? text.get() : type.name();
    return name.substr(name.rfind(':') + 1);
}

void close_and_wake(nb::pointer_and_handle<Holder> self) {
    self.p->close();
    call_hook("wake", nb::make_tuple(self.h));
}

}  // namespace

Holder::Holder(std::shared_ptr<void> object, const std::type_info& type, const void* raw)
    : object_(std::move(object)), type_(&type), raw_(raw) {}

Holder::Holder(Holder&& other) noexcept
    : object_(std::move(other.object_)),
      type_(other.type_),
      raw_(other.raw_),
      ledger_(std::move(other.ledger_)),
      used_(std::move(other.used_)),
      stop_(other.stop_),
      closed_(std::exchange(other.closed_, true)),
      at_once_(other.at_once_) {}

Holder::~Holder() { destroy(); }

void Holder::refuse(const std::type_info& wanted) const {
    const std::string name = name_of(*type_);
    if (type_ != &wanted) throw nb::type_error(fmt::format("expected {}, not {}", name_of(wanted), name).c_str());
    throw Error(name, EBADF, "it has been closed");
}

void Holder::close() {
    closed_ = true;
    if (users_ == 0 || at_once_) destroy();
}

// The queue goes first: only then has the device finished with the memory of its work. Meanwhile other threads
// run, and one that closes it too must find nothing to release.
void Holder::destroy() {
    closed_ = true;
    std::unique_ptr<Ledger> work = std::move(ledger_);
    const std::vector<Link> used = std::exchange(used_, {});
    if (stop_ != nullptr && object_.use_count() > 1) stop_(std::shared_ptr(object_).get());
    object_.reset();
    work.reset();
    for (const Link& other : used) other.holder->remove_user();
}

void Holder::use(std::vector<Link> others) {
    for (const Link& other : others) other.holder->add_user();
    used_.swap(others);
    for (const Link& other : others) other.holder->remove_user();
}

Ledger& Holder::ledger() {
    if (ledger_ == nullptr) ledger_ = std::make_unique<Ledger>();
    return *ledger_;
}

std::vector<std::uint64_t> Holder::posted_work() const {
    return ledger_ != nullptr ? ledger_->tags() : std::vector<std::uint64_t>();
}

int Holder::traverse(visitproc visit, void* argument) const {
    for (const Link& other : used_) {
        if (const int stop = other.object.traverse(visit, argument)) return stop;
    }
    return ledger_ != nullptr ? ledger_->traverse(visit, argument) : 0;
}

Link link_to(nb::handle owner, const char* name) {
    Holder* holder = nullptr;
    if (!nb::try_cast(owner, holder) || holder == nullptr) throw_wrong_type(name, owner, "an object of anyverbs");
    return {Ref(owner), holder};
}

void bind_owner(nb::module_& module) {
    const inquiry clear = [](PyObject* self) {
        if (nb::inst_ready(self)) nb::inst_ptr<Holder>(self)->destroy();
        return 0;
    };
    const auto raw = [](const Holder& self) {
        self.require_open();
        return reinterpret_cast<std::uintptr_t>(self.raw());
    };
    nb::class_<Holder>(module, "Owner", collectable<Holder>(clear),
                       "The base of all that can be closed. Owners may be closed or dropped in any order: one that "
                       "another needs lives on, out of sight, until that one is gone.")
        .def("__init__", [](Holder* self, Holder& from) { new (self) Holder(std::move(from)); })
        .def("close", close_and_wake,
             "Gives the object up, and wakes all that wait on it. To use it afterwards is a ClosedError; to close it "
             "again is not.")
        .def_prop_ro("closed", &Holder::closed, "Whether it has been closed.")
        .def_prop_ro("raw", raw, "The address of the C handle, for ctypes or another extension.")
        .def("__enter__",
             [](nb::pointer_and_handle<Holder> self) {
                 self.p->require_open();
                 return Typed<nb::detail::const_name("typing.Self")>(nb::borrow(self.h));
             })
        .def(
            "__exit__", [](nb::handle self, const nb::args&) { call_hook("close", nb::make_tuple(self)); },
            nb::sig("def __exit__(self, *details: object) -> None"))
        .def("__repr__", [](nb::handle self) { return nb::str(call_hook("describe", nb::make_tuple(self))); });

    module.def("use", [](Holder& user, nb::handle other) {
        std::vector<Link> others;
        others.push_back(link_to(other, "owner"));
        user.use(std::move(others));
    });
    module.def("posted_work", &Holder::posted_work);
    module.def("forget_work", [](const std::vector<Ledger::Tag>& tags) {
        for (const Ledger::Tag tag : tags) Ledger::settle(tag);
    });
}

}  // namespace anyverbs::python
