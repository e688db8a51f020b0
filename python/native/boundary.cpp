#include "boundary.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "api/waiting.hpp"
#include "gil.hpp"

namespace anyverbs::python {
namespace {

// Never released: errors are raised during shutdown too, when nothing can be imported.
PyObject* hooks = nullptr;

// Around a C function, only the end of the thread can unwind this.
struct Parking {
    bool returned = false;
    ~Parking() {
        while (!returned) pause();
    }
};

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
    try {
        std::rethrow_exception(thrown);
    } catch (const Error& error) {
        const nb::object exception = to_exception(error);
        PyErr_SetObject(exception.type().ptr(), exception.ptr());
    }
}

// Where the low `size` bytes of a 64-bit number are.
constexpr std::size_t low_bytes(std::size_t size) { return std::endian::native == std::endian::little ? 0 : 8 - size; }

}  // namespace

[[gnu::noinline]] nb::object call_hook(const char* name, const nb::tuple& arguments) {
    PyObject* result = nullptr;
    {
        Parking parking;
        result = PyObject_Call(PyDict_GetItemString(hooks, name), arguments.ptr(), nullptr);
        parking.returned = true;
    }
    if (result == nullptr) nb::raise_python_error();
    return nb::steal(result);
}

[[gnu::noinline]] void release_last(PyObject* object) {
    Parking parking;
    Py_DECREF(object);
    parking.returned = true;
}

[[gnu::noinline]] void reacquire(PyThreadState* state) {
    Parking parking;
    PyEval_RestoreThread(state);
    parking.returned = true;
}

std::string name_of_type(nb::handle value) { return to_text(value.type().attr("__name__")); }

void throw_wrong_type(const char* name, nb::handle value, const char* wanted) {
    throw nb::type_error(fmt::format("{} must be {}, not {}", name, wanted, name_of_type(value)).c_str());
}

Error invalid(const char* call, const std::string& cause) { return {call, EINVAL, cause}; }

nb::object to_exception(const Error& error) {
    // A cause may quote any bytes that the user or a peer gave.
    return call_hook("make_error", nb::make_tuple(error.code().value(), to_bytes(error.call()), to_bytes(error.cause()),
                                                  static_cast<int>(error.status())));
}

void raise_work_error(const Error& error, nb::handle id) {
    const nb::object exception = to_exception(error);
    exception.attr("id") = id;
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    nb::raise_python_error();
}

nb::str to_str(const std::string& text) {
    PyObject* made = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
    if (made == nullptr) nb::raise_python_error();
    return nb::steal<nb::str>(made);
}

std::string to_text(nb::handle text) {
    const auto bytes = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"));
    if (!bytes.is_valid()) nb::raise_python_error();
    return {bytes.c_str(), bytes.size()};
}

std::uint64_t to_unsigned(nb::handle value, const char* name, std::uint64_t most) {
    if (PyIndex_Check(value.ptr()) == 0) throw_wrong_type(name, value, "an integer");
    const nb::object number = nb::steal(PyNumber_Index(value.ptr()));
    if (!number.is_valid()) nb::raise_python_error();
    const std::uint64_t result = PyLong_AsUnsignedLongLong(number.ptr());
    if (result <= most && (result != UINT64_MAX || PyErr_Occurred() == nullptr)) return result;
    PyErr_Clear();
    throw invalid(name, fmt::format("{} is not from 0 to {}", nb::str(number).c_str(), most));
}

Any to_dict(const void* from, std::span<const Field> fields) {
    nb::dict dict;
    for (const auto& [name, offset, size] : fields) {
        const char* member = static_cast<const char*>(from) + offset;
        if (size > sizeof(std::uint64_t)) {
            dict[name] = nb::bytes(member, size);
            continue;
        }
        std::uint64_t number = 0;
        std::memcpy(reinterpret_cast<char*>(&number) + low_bytes(size), member, size);
        dict[name] = number;
    }
    return Any(dict);
}

nb::handle item(nb::handle dict, const char* name) {
    PyObject* value = PyDict_GetItemString(dict.ptr(), name);
    return value == Py_None ? nullptr : value;
}

void from_dict(nb::handle dict, void* into, std::span<const Field> fields) {
    for (const auto& [name, offset, size] : fields) {
        char* member = static_cast<char*>(into) + offset;
        const nb::handle value = item(dict, name);
        if (!value.is_valid()) continue;
        if (size > sizeof(std::uint64_t)) {
            if (PyBytes_Size(value.ptr()) != static_cast<Py_ssize_t>(size)) throw_wrong_type(name, value, "a GID");
            std::memcpy(member, PyBytes_AsString(value.ptr()), size);
            continue;
        }
        const std::uint64_t number = to_unsigned(value, name, UINT64_MAX >> (64 - 8 * size));
        std::memcpy(member, reinterpret_cast<const char*>(&number) + low_bytes(size), size);
    }
}

}  // namespace anyverbs::python

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming)
    using namespace anyverbs::python;
    // What a daemon thread holds at exit is never released, through no fault of the program's.
    nb::set_leak_warnings(false);
    hooks = nb::object(nb::module_::import_("anyverbs._hooks").attr("__dict__")).attr("copy")().release().ptr();
    anyverbs::detail::on_waiting = MayWait::let_go;
    nb::register_exception_translator(translate);
    for (const auto bind : {bind_owner, bind_memory, bind_work, bind_posting, bind_devices, bind_queues, bind_ethernet,
                            bind_ids, bind_tensors, bind_connections, bind_endpoints, bind_triggered}) {
        bind(module);
    }
}
