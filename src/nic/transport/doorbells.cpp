#include "nic/transport/doorbells.hpp"

#include <cerrno>
#include <cstring>
#include <utility>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

Registers::Registers(Doorbells& all, Size size) : all_(all), size_(size) {
    const auto kind = static_cast<std::size_t>(size);
    const std::uint32_t limit = Doorbells::most_registers[kind];
    Doorbells::Pool& pool = all.pools_[kind];
    if (!pool.free.empty()) {
        data_ = pool.free.back();
        pool.free.pop_back();
        for (std::uint32_t offset = 0; offset != lengths[kind]; offset += sizeof(std::uint32_t))
            std::atomic_ref(*word_at(offset)).store(0, std::memory_order_relaxed);
        return;
    }
    if (pool.ever_used == limit) {
        refuse(ENOMEM, "this process has {} {}, which is the limit. Destroy some first", limit,
               size == Size::page ? "UARs" : "exported queues");
    }
    if (!pool.memory) pool.memory.emplace(std::size_t{limit} * lengths[kind]);
    if (pool.free.capacity() == pool.ever_used) pool.free.reserve(2 * pool.ever_used + 1);  // For the destructor.
    data_ = &(*pool.memory)[std::size_t{pool.ever_used++} * lengths[kind]];
}

Registers::~Registers() { all_.pools_[static_cast<std::size_t>(size_)].free.push_back(data_); }

Doorbell::Doorbell(Doorbells& all, std::uint32_t* word, Kind kind, std::function<void(std::uint32_t)> handler)
    : all_(all), kind_(kind), handler_(std::move(handler)), index_(all.add(*this, word)) {}

Doorbell::~Doorbell() { all_.remove(index_); }

void Doorbell::clear() const noexcept {
    Doorbells::Watch& watch = all_.watches_[index_];
    watch.seen = std::atomic_ref(*watch.word) = 0;
}

void Doorbell::replace(std::uint32_t heard, std::uint32_t unlike_any) const noexcept {
    Doorbells::Watch& watch = all_.watches_[index_];
    std::atomic_ref(*watch.word).compare_exchange_strong(heard, unlike_any);
    watch.seen = unlike_any;
}

// While the list changes, it may be wrong either way. The next look is right again.
bool Doorbells::Watch::is_rung() const noexcept {
    return std::atomic_ref(*word.load(std::memory_order_relaxed)).load(std::memory_order_relaxed) !=
           seen.load(std::memory_order_relaxed);
}

bool Doorbells::any_rung() const noexcept {
    for (std::uint32_t index = 0, end = count(); index != end; ++index) {
        if (watches_[index].is_rung()) return true;
    }
    return false;
}

bool Doorbells::attend() noexcept {
    bool rung = false;
    for (std::uint32_t index = 0; index != owners_.size(); ++index) {
        Watch& watch = watches_[index];
        if (!watch.is_rung()) continue;
        const Doorbell& owner = *owners_[index];
        const std::atomic_ref word(*watch.word);
        // Both pair with the program's barrier before it rings. Its ring and its record are read only after this.
        owner.handler_(owner.kind_ == Doorbell::Kind::naming ? word.exchange(0) : watch.seen = word.load());
        rung = true;
    }
    return rung;
}

std::uint32_t Doorbells::add(Doorbell& doorbell, std::uint32_t* word) {
    if (!watch_memory_) watches_ = &watch_memory_.emplace(most_words)[0];
    const auto index = static_cast<std::uint32_t>(owners_.size());
    owners_.push_back(&doorbell);
    watches_[index].word = word;
    watches_[index].seen = 0;
    count_.store(index + 1, std::memory_order_release);
    return index;
}

// The last one takes its place.
void Doorbells::remove(std::uint32_t index) noexcept {
    const std::uint32_t last = owners_.back()->index_;
    watches_[index].word = watches_[last].word.load();
    watches_[index].seen = watches_[last].seen.load();
    (owners_[index] = owners_.back())->index_ = index;
    owners_.pop_back();
    count_.store(last, std::memory_order_release);
}

}  // namespace anyverbs::nic
