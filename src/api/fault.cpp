#include "anyverbs/fault.hpp"

#include <string>
#include <utility>

#include "anyverbs/backend.hpp"
#include "api/failure.hpp"
#include "api/table.hpp"

namespace anyverbs {

Fault::Fault(std::string_view rule) {
    if (!detail::verbs().is_software()) detail::fail("Fault", EOPNOTSUPP, "only the software NIC can be made to fail");
    if (rule.find('\0') != std::string_view::npos) detail::fail("Fault", EINVAL, "the rule holds a zero byte");
    count_ = verbs_function<decltype(anyverbs_count_fault)>("anyverbs_count_fault");
    remove_ = verbs_function<decltype(anyverbs_remove_fault)>("anyverbs_remove_fault");
    std::uint32_t id = 0;
    detail::check("Fault",
                  verbs_function<decltype(anyverbs_add_fault)>("anyverbs_add_fault")(std::string(rule).c_str(), &id));
    id_ = id;
}

Fault::Fault(Fault&& other) noexcept
    : count_(other.count_), remove_(other.remove_), id_(std::exchange(other.id_, std::nullopt)), fired_(other.fired_) {}

Fault& Fault::operator=(Fault other) noexcept {
    std::swap(count_, other.count_);
    std::swap(remove_, other.remove_);
    std::swap(id_, other.id_);
    std::swap(fired_, other.fired_);
    return *this;
}

std::uint64_t Fault::fired() const noexcept {
    std::uint64_t times = fired_;
    if (id_) count_(*id_, &times);
    return times;
}

void Fault::lift() noexcept {
    fired_ = fired();
    if (const auto id = std::exchange(id_, std::nullopt)) remove_(*id);
}

}  // namespace anyverbs
