// Crossing between Python and C++: references, numbers, keyword arguments and C structs.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "anyverbs/anyverbs.hpp"

namespace anyverbs::python {

namespace nb = nanobind;

// A value that the stubs call `name`. We check it ourselves, to say more than "incompatible function arguments".
template <nb::detail::descr name>
struct Typed : nb::object {
    using nb::object::object;
    explicit Typed(nb::object value) : nb::object(std::move(value)) {}
    static constexpr auto Name = name;               // NOLINT(readability-identifier-naming)
    static bool check_(nb::handle) { return true; }  // NOLINT(readability-identifier-naming)
};
using Any = Typed<nb::detail::const_name("typing.Any")>;
using Integer = Typed<nb::detail::const_name("int")>;
using MaybeInteger = Typed<nb::detail::const_name("int | None")>;

// Python code can lose the GIL, and a daemon thread that asks for it back during shutdown is unwound. That would abort
// the process in a destructor or in nanobind's dispatcher, so these two run Python code and park such a thread instead.
// The function is one of the module anyverbs._hooks.
nb::object call_hook(const char* name, const nb::tuple& arguments);
void release_last(PyObject* object);

// The same care, for taking the GIL back.
void reacquire(PyThreadState* state);

// A strong reference to an object of the user's. Dropping it may run any code, ours included.
class Ref {
public:
    Ref() = default;
    explicit Ref(nb::handle object) : object_(object.inc_ref().ptr()) {}
    Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    Ref& operator=(Ref other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Ref() {
        if (object_ == nullptr) return;
        if (Py_REFCNT(object_) == 1) {
            release_last(object_);
        } else {
            Py_DECREF(object_);
        }
    }

    [[nodiscard]] PyObject* get() const { return object_; }
    [[nodiscard]] Any or_none() const { return nb::borrow<Any>(object_ != nullptr ? object_ : Py_None); }
    int traverse(visitproc visit, void* argument) const { return object_ != nullptr ? visit(object_, argument) : 0; }

private:
    PyObject* object_ = nullptr;
};

// Lets the collector see what a T holds, and with `clear` break a cycle there.
template <class T>
nb::type_slots collectable(inquiry clear = nullptr) {
    const traverseproc traverse = [](PyObject* self, visitproc visit, void* argument) {
        if (const int stop = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), argument)) return stop;
        return nb::inst_ready(self) ? nb::inst_ptr<T>(self)->traverse(visit, argument) : 0;
    };
    static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                        {clear != nullptr ? Py_tp_clear : 0, reinterpret_cast<void*>(clear)},
                                        {0, nullptr}};
    return nb::type_slots(slots);
}

std::string name_of_type(nb::handle value);
[[noreturn]] void throw_wrong_type(const char* name, nb::handle value, const char* wanted);
Error invalid(const char* call, const std::string& cause);
nb::object to_exception(const Error& error);
[[noreturn]] void raise_work_error(const Error& error, nb::handle id);

// An argument that must be of a native class. `wanted` is what the user calls that.
template <class T>
T& argument(nb::handle value, const char* name, const char* wanted) {
    if (!nb::isinstance<T>(value) || !nb::inst_ready(value)) throw_wrong_type(name, value, wanted);
    return *nb::inst_ptr<T>(value);
}

std::uint64_t to_unsigned(nb::handle value, const char* name, std::uint64_t most);
template <class T>
T to(nb::handle value, const char* name) {
    if constexpr (std::is_enum_v<T>) {
        return static_cast<T>(to<std::underlying_type_t<T>>(value, name));
    } else {
        return static_cast<T>(to_unsigned(value, name, std::numeric_limits<T>::max()));
    }
}

inline nb::bytes to_bytes(Bytes bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline Bytes bytes_of(const nb::bytes& bytes) { return {bytes.data(), bytes.size()}; }
// Names come from users and peers, and may hold any bytes.
nb::str to_str(const std::string& text);
std::string to_text(nb::handle text);

// One member of a plain struct, which crosses as an item of a dict: a number if it has up to 8 bytes, else bytes.
struct Field {
    const char* name;
    std::size_t offset;
    std::size_t size;
};
// For use where `Struct` names the struct.
#define ANYVERBS_FIELD(member) \
    Field { #member, offsetof(Struct, member), sizeof(std::declval <Struct>().member) }

Any to_dict(const void* from, std::span<const Field> fields);
// Items that are missing or None leave their member as it is.
void from_dict(nb::handle dict, void* into, std::span<const Field> fields);
// Null if it is missing or None.
nb::handle item(nb::handle dict, const char* name);

Any to_dict(const ibv_ah_attr& route);
Any to_dict(const ibv_qp_attr& attributes);
QueuePairOptions to_queue_pair_options(nb::handle dict);
// A Python Completion with its request's id. The request is released.
nb::object settled(const Completion& completion);

void bind_owner(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_work(nb::module_& module);
void bind_posting(nb::module_& module);
void bind_queues(nb::module_& module);
void bind_ethernet(nb::module_& module);
void bind_ids(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_connections(nb::module_& module);
void bind_endpoints(nb::module_& module);
void bind_triggered(nb::module_& module);

}  // namespace anyverbs::python
