#include "nic/transport/doorbells.hpp"

#include <endian.h>

#include <algorithm>
#include <utility>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

constexpr std::size_t register_size = std::size_t{2} * register_half;

Doorbell::Doorbell(Doorbells& all, std::function<void(std::uint32_t)> handler)
    : all_(all), handler_(std::move(handler)), index_(all.add(*this)) {}

Doorbell::~Doorbell() { all_.remove(index_); }

std::byte* Doorbell::address() const noexcept { return all_.registers_ + index_ * register_size; }

bool Doorbell::attend() noexcept {
    bool rung = false;
    for (std::uint32_t half = 0; half < 2; ++half) {
        const auto word = all_.word(index_, half);
        if (word.load(std::memory_order_relaxed) == 0) continue;
        // Pairs with the program's barrier before it rings. The doorbell record is read only after this.
        handler_(be32toh(word.exchange(0, std::memory_order_seq_cst)));
        rung = true;
    }
    return rung;
}

std::atomic_ref<std::uint32_t> Doorbells::word(std::uint32_t index, std::uint32_t half) const noexcept {
    return std::atomic_ref(
        reinterpret_cast<std::uint32_t*>(registers_ + index * register_size + half * register_half)[1]);
}

bool Doorbells::is_rung(std::uint32_t index) const noexcept {
    return (word(index, 0).load(std::memory_order_relaxed) | word(index, 1).load(std::memory_order_relaxed)) != 0;
}

bool Doorbells::any_rung() const noexcept {
    for (std::uint32_t index = 0, end = count(); index != end; ++index) {
        if (is_rung(index)) return true;
    }
    return false;
}

bool Doorbells::attend() noexcept {
    bool rung = false;
    for (std::uint32_t index = 0; index != owners_.size(); ++index) {
        if (!is_rung(index)) continue;
        if (owners_[index] != nullptr) {
            rung |= owners_[index]->attend();
        } else {
            word(index, 0) = word(index, 1) = 0;  // Its queue has been destroyed.
        }
    }
    return rung;
}

std::uint32_t Doorbells::add(Doorbell& doorbell) {
    if (!memory_) registers_ = &memory_.emplace(limit * register_size)[0];
    const auto index =
        static_cast<std::uint32_t>(std::find(owners_.begin() + first_free_, owners_.end(), nullptr) - owners_.begin());
    if (index == limit) refuse(ENOMEM, "{} queue pairs and completion queues are exported, which is the limit", limit);
    if (index == owners_.size()) owners_.push_back(nullptr);
    owners_[index] = &doorbell;
    first_free_ = index + 1;
    word(index, 0) = word(index, 1) = 0;
    count_.store(static_cast<std::uint32_t>(owners_.size()), std::memory_order_release);
    return index;
}

void Doorbells::remove(std::uint32_t index) noexcept {
    owners_[index] = nullptr;
    while (!owners_.empty() && owners_.back() == nullptr) owners_.pop_back();
    first_free_ = std::min({first_free_, index, static_cast<std::uint32_t>(owners_.size())});
    count_.store(static_cast<std::uint32_t>(owners_.size()), std::memory_order_release);
}

}  // namespace anyverbs::nic
