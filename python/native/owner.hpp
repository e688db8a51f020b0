// Who keeps what alive. The GIL guards all of it.
#pragma once

#include <functional>
#include <memory>
#include <typeinfo>
#include <vector>

#include "boundary.hpp"
#include "gil.hpp"

namespace anyverbs::python {

class Ledger;
class Holder;

// A reference to an owner.
struct Link {
    Ref object;
    Holder* holder;
};

// The Python class Owner: one object of the C++ API, of any type.
class Holder {
public:
    template <class T>
    static Holder of(std::shared_ptr<T> object, const void* raw) {
        return {std::move(object), typeid(T), raw};
    }
    template <class T>
    static Holder of(T object) {
        const void* raw = object.raw();
        return of(share_waiting(std::move(object)), raw);
    }
    Holder(Holder&& other) noexcept;
    ~Holder();

    // Throws unless it is open and a T. The pointer survives a close by another thread.
    template <class T>
    [[nodiscard]] std::shared_ptr<T> as() const {
        return {object_, &peek<T>()};
    }
    // The same, for a caller that runs no Python code while it uses the result.
    template <class T>
    [[nodiscard]] T& peek() const {
        if (!is<T>() || closed_) [[unlikely]]
            refuse(typeid(T));
        return *static_cast<T*>(object_.get());
    }
    template <class T>
    [[nodiscard]] bool is() const {
        return type_ == &typeid(T);
    }
    void require_open() const {
        if (closed_) [[unlikely]]
            refuse(*type_);
    }
    [[nodiscard]] bool closed() const { return closed_; }
    [[nodiscard]] const void* raw() const { return raw_; }

    // A closed object lasts while posted work or another owner uses it, unless peers can reach memory through it.
    void close();
    void close_at_once() { at_once_ = true; }
    // For an object that works on while another thread's call holds it: how destroying it stops that.
    void stop_with(void (*stop)(void*)) { stop_ = stop; }
    void add_user() { ++users_; }
    void remove_user() {
        if (--users_ == 0 && closed_) destroy();
    }
    // Uses these until it is destroyed, in place of those before.
    void use(std::vector<Link> others);

    // Holds this even when it is closed, until the Python object is freed.
    void keep_for_life(std::shared_ptr<const void> memory) { for_life_ = std::move(memory); }

    // The work that was posted to it.
    Ledger& ledger();
    // The tags of that work. Take them before a reset, since another thread may post while that goes on.
    [[nodiscard]] std::vector<std::uint64_t> posted_work() const;

    int traverse(visitproc visit, void* argument) const;
    void destroy();

private:
    Holder(std::shared_ptr<void> object, const std::type_info& type, const void* raw);
    [[noreturn]] void refuse(const std::type_info& wanted) const;

    std::shared_ptr<void> object_;
    const std::type_info* type_;
    const void* raw_;
    std::unique_ptr<Ledger> ledger_;
    std::vector<Link> used_;
    std::shared_ptr<const void> for_life_;
    void (*stop_)(void*) = nullptr;
    std::size_t users_ = 0;
    bool closed_ = false;
    bool at_once_ = false;
};

Link link_to(nb::handle owner, const char* name);

// Calls a member of what `holder` has, in a scope that may wait. The arguments have been converted by then.
template <class T, class Member, class... Arguments>
auto call_waiting(const Holder& holder, Member member, const Arguments&... arguments) {
    const auto object = holder.as<T>();
    return may_wait([&] { return std::invoke(member, *object, arguments...); });
}

// The same, for what one thread at a time may use.
template <class T, class Member, class... Arguments>
auto call_in_turn(const Holder& holder, Member member, const Arguments&... arguments) {
    const auto object = holder.as<T>();
    return in_turn([&] { return std::invoke(member, *object, arguments...); });
}

// An owner that the user passed as the argument `name`. Null for None.
template <class T>
std::shared_ptr<T> optional_owner(nb::handle owner, const char* name) {
    return owner.is_valid() && !owner.is_none() ? link_to(owner, name).holder->as<T>() : nullptr;
}

// The base of a Python class with methods of its own that are too hot to write in Python.
template <class Derived, class... Extras>
nb::class_<Derived, Holder> derived_class(nb::module_& module, const char* name, const Extras&... extras) {
    return nb::class_<Derived, Holder>(module, name, extras...).def("__init__", [](Derived* self, Holder& from) {
        new (self) Derived{std::move(from)};
    });
}

}  // namespace anyverbs::python
