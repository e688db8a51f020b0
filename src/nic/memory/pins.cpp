#include "nic/memory/pins.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <csignal>

#include "nic/base/explain.hpp"
#include "nic/memory/address_space.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/protocol/gid.hpp"

namespace anyverbs::nic {
namespace {

Span::Index::key_type key_of(PageRange range) noexcept {
    return {static_cast<unsigned>(std::bit_width(range.length())), range.start};
}

}  // namespace

// Keeps touches() out while the index changes. Signals wait, since a handler may unmap memory, or may be how a
// collector suspends this thread before it does.
class Pins::Exclusive {
public:
    explicit Exclusive(const Pins& pins) noexcept : busy_(pins.busy_) {
        // A copy that sets pages aside may fault, and a blocked fault kills.
        const std::uint64_t all_but_faults = ~(1ULL << (SIGSEGV - 1) | 1ULL << (SIGBUS - 1) | 1ULL << (SIGSYS - 1));
        direct_call(SYS_rt_sigprocmask, SIG_BLOCK, &all_but_faults, &mask_, sizeof mask_);
        // Pairs with the release below.
        for (int tries = 0; busy_.exchange(true, std::memory_order_acquire); ++tries) {
            tries < 200 ? spin_pause() : sleep_ns(10'000);
        }
    }
    Exclusive(const Exclusive&) = delete;
    Exclusive& operator=(const Exclusive&) = delete;
    ~Exclusive() {
        busy_.store(false, std::memory_order_release);
        direct_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask_, 0, sizeof mask_);
    }

private:
    std::atomic<bool>& busy_;
    std::uint64_t mask_ = 0;
};

Pin::Pin(Pins& pins, PageRange pages, bool writable, bool shared)
    : pins_(pins), writable_(writable), shared_(shared), spans_(pins.pool_.resource()) {
    const Pins::Exclusive changing(pins);
    pins.add(*this, pages.start, pages, Span::Place::with_program);
    pins.any_ = true;
}

SpentPages::~SpentPages() {
    for (const PageRange range : std::span(ranges_).first(count_)) direct_call(SYS_munmap, range.start, range.length());
}

bool SpentPages::take(PageRange range) noexcept {
    if (count_ == ranges_.size()) return false;
    ranges_[count_++] = range;
    return true;
}

Pin::~Pin() {
    const Pins::Exclusive changing(pins_);
    for (const auto& [origin, span] : spans_) {
        if (span.place != Span::Place::lost) pins_.index_.erase(span.listing);
        if (span.place == Span::Place::aside) pins_.release(span.now, spent_);
    }
}

const Span* Pin::span_at(std::uint64_t address) const noexcept {
    const Span& span = std::prev(spans_.upper_bound(address))->second;
    return is_abandoned_ || span.place == Span::Place::lost ? nullptr : &span;
}

std::byte* Pin::locate(std::uint64_t address) const noexcept {
    const Span* span = span_at(address);
    return span != nullptr ? to_pointer(span->now.start + (address - span->origin)) : nullptr;
}

std::byte* Pin::find(std::uint64_t address, std::uint32_t length, bool writing) const noexcept {
    const Span* span = span_at(address);
    if (span == nullptr) return nullptr;
    const std::uint64_t now = span->now.start + (address - span->origin);
    return now + length <= span->now.end && (!was_protected || fault_in(now, length, writing)) ? to_pointer(now)
                                                                                               : nullptr;
}

template <class Copy>
bool Pin::walk(std::uint64_t address, std::uint32_t length, bool writing, std::uint32_t for_qpn,
               Copy copy) const noexcept {
    std::uint32_t done = 0;
    for (auto entry = std::prev(spans_.upper_bound(address)); done < length; ++entry) {
        const Span& span = entry->second;
        if (is_abandoned_ || span.place == Span::Place::lost) {
            return explained(false,
                             "qp {:#x}: the memory at {:#x} was unmapped while key {:#x} had it registered, and the "
                             "kernel would not let us keep its pages. Deregister memory before freeing it",
                             for_qpn, address + done, region_key);
        }
        const std::uint64_t now = span.now.start + (address + done - span.origin);
        const auto part = static_cast<std::uint32_t>(std::min<std::uint64_t>(length - done, span.now.end - now));
        if (!copy(now, done, part, !was_protected || fault_in(now, part, writing))) return false;
        done += part;
    }
    return true;
}

bool Pin::gather(std::uint64_t address, std::byte* to, std::uint32_t length, std::uint32_t for_qpn) const noexcept {
    return walk(address, length, false, for_qpn,
                [to](std::uint64_t now, std::uint32_t done, std::uint32_t part, bool is_open) {
                    return (is_open && try_copy<copy_in_order>(to + done, to_pointer(now), part)) ||
                           force_read(now, to + done, part);
                });
}

bool Pin::scatter(std::uint64_t address, const std::byte* from, std::uint32_t length,
                  std::uint32_t for_qpn) const noexcept {
    return walk(address, length, true, for_qpn,
                [from](std::uint64_t now, std::uint32_t done, std::uint32_t part, bool is_open) {
                    return (is_open && try_copy<copy_in_order>(to_pointer(now), from + done, part)) ||
                           force_write(now, from + done, part);
                });
}

bool Pins::touches(PageRange range) const noexcept {
    if (range.length() == 0 || !any_.load(std::memory_order_relaxed) || !is_own_process()) return false;
    const Exclusive reading(*this);
    for (std::uint32_t i = 0; i < postponed_count_; ++i) {
        if (postponed_[i].overlaps(range)) return true;
    }
    return find_in(range, [](const Span&) { return true; }) != nullptr;
}

void Pins::add(Pin& pin, std::uint64_t origin, PageRange now, Span::Place place) {
    const auto listing = index_.emplace(key_of(now), nullptr);
    try {
        listing->second = &pin.spans_.emplace(origin, Span{&pin, origin, now, place, listing}).first->second;
    } catch (const std::bad_alloc&) {
        index_.erase(listing);
        throw;
    }
}

void Pins::relist(Span& span, PageRange now) noexcept {
    span.now = now;
    auto node = index_.extract(span.listing);
    node.key() = key_of(now);
    span.listing = index_.insert(std::move(node));
}

// The span keeps the part before `at`.
void Pins::split(Span& span, std::uint64_t at) {
    add(*span.pin, span.origin + (at - span.now.start), {at, span.now.end}, span.place);
    relist(span, {span.now.start, at});
}

void Pins::prepare(const Remapping& change) noexcept {
    const Exclusive changing(*this);
    kept_.clear();
    kept_all_ = true;
    try {
        for (const PageRange range : change.dropped) keep(range, change.effect);
    } catch (const std::bad_alloc&) {
        kept_all_ = false;
    }
}

// Pages that several regions have are kept once, for all of them.
void Pins::keep(PageRange range, Remapping::Effect effect) {
    found_.clear();
    for_each_hit_by({.dropped = {range}, .effect = effect}, [&](Span& span, PageRange) { found_.push_back(&span); });
    std::ranges::sort(found_, {}, [](const Span* span) { return span->now.start; });
    for (std::size_t i = 0; i < found_.size();) {
        PageRange run = found_[i]->now;
        const bool shared = found_[i]->pin->shared_;
        // Private neighbours move together, or each would cost a mapping.
        const auto joins = [&](const Span& next) {
            return next.now.start < run.end || (next.now.start == run.end && !shared && !next.pin->shared_);
        };
        for (; i < found_.size() && joins(*found_[i]); ++i) run.end = std::max(run.end, found_[i]->now.end);
        const Keeping keeping = effect == Remapping::Effect::punches_file ? Keeping::doomed
                                : shared                                  ? Keeping::shared
                                                                          : Keeping::own;
        for (run = {std::max(run.start, range.start), std::min(run.end, range.end)}; run.length() != 0;) {
            KeptPages& kept = kept_.emplace_back();
            kept = set_aside(run, keeping);
            run.start = kept.from.end;
        }
    }
}

void Pins::commit(const Remapping& change, std::uint64_t moved_to) noexcept {
    const Exclusive changing(*this);
    const auto abandon = [](Span& span, PageRange) { span.pin->is_abandoned_ = true; };
    const bool shared_too = change.effect != Remapping::Effect::empties_private;
    try {
        for (const KeptPages& kept : kept_)
            follow(kept.from, kept.to, kept.to != 0 ? Span::Place::aside : Span::Place::lost, shared_too);
        if (!kept_all_) for_each_hit_by({.dropped = change.dropped, .effect = change.effect}, abandon);
        if (moved_to != change.moved.start) follow(change.moved, moved_to, Span::Place::with_program, true);
    } catch (const std::bad_alloc&) {
        for_each_hit_by(change, abandon);
    }
}

void Pins::follow(PageRange from, std::uint64_t to, Span::Place place, bool shared_too) {
    const auto collect = [&] {
        found_.clear();
        for_each_in(from, [&](Span& span) {
            if (shared_too || !span.pin->shared_) found_.push_back(&span);
        });
    };
    collect();
    for (Span* span : found_) {
        if (span->now.end > from.end) split(*span, from.end);
        if (span->now.start < from.start) split(*span, from.start);
    }
    collect();
    for (Span* span : found_) {
        span->place = place;
        if (place == Span::Place::lost) {
            index_.erase(span->listing);
        } else {
            relist(*span, {span->now.start - from.start + to, span->now.end - from.start + to});
        }
    }
}

void Pins::roll_back() noexcept {
    for (const KeptPages& kept : kept_) put_back(kept);
}

// Unmaps the parts that no other region has.
void Pins::release(PageRange aside, SpentPages* later) const noexcept {
    while (aside.start < aside.end) {
        std::uint64_t next_held = aside.end;
        const Span* holder = find_in(aside, [&](const Span& span) {
            next_held = std::min(next_held, span.now.start);
            return span.now.start <= aside.start;
        });
        if (holder == nullptr && (later == nullptr || !later->take({aside.start, next_held})))
            direct_call(SYS_munmap, aside.start, next_held - aside.start);
        aside.start = holder != nullptr ? holder->now.end : next_held;
    }
}

void Pins::find_uninherited(void (*on_lost)(Pin&)) noexcept {
    for (auto entry = index_.begin(); entry != index_.end();) {
        Span& span = *(entry++)->second;
        if (direct_call(SYS_msync, span.now.start, span.now.length(), MS_ASYNC) != -ENOMEM) continue;
        span.place = Span::Place::lost;
        index_.erase(span.listing);
        on_lost(*span.pin);
    }
}

bool Pins::postpone(PageRange range) noexcept {
    const Exclusive changing(*this);
    if (postponed_count_ == postponed_.size()) return false;
    postponed_[postponed_count_] = range;
    ++postponed_count_;
    return true;
}

std::optional<PageRange> Pins::oldest_postponed() const noexcept {
    return postponed_count_ != 0 ? std::optional(postponed_[0]) : std::nullopt;
}

void Pins::drop_postponed() noexcept {
    const Exclusive changing(*this);
    std::shift_left(postponed_.begin(), postponed_.end(), 1);
    --postponed_count_;
}

}  // namespace anyverbs::nic
