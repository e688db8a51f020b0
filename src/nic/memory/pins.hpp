// A card keeps the pages of a region whatever the program does to their addresses. We cannot pin pages, so we follow
// them: each region knows where its pages are now, and those that the program gives up get an address of ours.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include "nic/base/page_pool.hpp"
#include "nic/memory/layout.hpp"
#include "nic/memory/pages.hpp"

namespace anyverbs::nic {

class Pin;
class Pins;

// Pages of one region that lie together.
struct Span {
    enum class Place : std::uint8_t { with_program, aside, lost };
    // By the bit width of their length, and then by where they are. That bounds the search for those that overlap.
    using Index = std::pmr::multimap<std::pair<unsigned, std::uint64_t>, Span*>;

    Pin* pin;
    std::uint64_t origin;  // Where they were at registration.
    PageRange now;
    Place place;
    Index::iterator listing;  // Lost ones have none.
};

// Pages that no region has any more. Freeing them is slow, so it waits until this is destroyed, after the locks have
// gone.
class SpentPages {
public:
    SpentPages() = default;
    SpentPages(const SpentPages&) = delete;
    SpentPages& operator=(const SpentPages&) = delete;
    ~SpentPages();

    // False if it has no room.
    bool take(PageRange range) noexcept;

private:
    std::array<PageRange, 16> ranges_{};
    std::size_t count_ = 0;
};

// The pages of one region. Addresses are those that they had at registration. Needs the control lock.
class Pin final : public Layout {
public:
    Pin(Pins& pins, PageRange pages, bool writable, bool shared);
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin();

    [[nodiscard]] bool is_writable() const noexcept { return writable_; }
    // Null unless all those bytes lie together, and can be touched without a fault.
    [[nodiscard]] std::byte* find(std::uint64_t address, std::uint32_t length, bool writing) const noexcept;
    bool gather(std::uint64_t address, std::byte* to, std::uint32_t length,
                std::uint32_t for_qpn) const noexcept override;
    bool scatter(std::uint64_t address, const std::byte* from, std::uint32_t length,
                 std::uint32_t for_qpn) const noexcept override;
    [[nodiscard]] std::byte* locate(std::uint64_t address) const noexcept override;
    [[nodiscard]] bool has_own_addresses() const noexcept override { return true; }

    // Just before it is destroyed.
    void leave_pages_to(SpentPages& spent) noexcept { spent_ = &spent; }

    bool was_protected = false;
    // These are the key table's.
    bool is_displaced = false;
    std::uint32_t first_key_slot = 0;
    std::uint32_t region_key = 0;  // Zero if the pages are not those of a region.

private:
    friend class Pins;
    // Null if its pages are lost.
    [[nodiscard]] const Span* span_at(std::uint64_t address) const noexcept;
    template <class Copy>
    bool walk(std::uint64_t address, std::uint32_t length, bool writing, std::uint32_t for_qpn,
              Copy copy) const noexcept;

    Pins& pins_;
    SpentPages* spent_ = nullptr;
    bool writable_;
    bool shared_;
    bool is_abandoned_ = false;                 // There was no memory to note where its pages went.
    std::pmr::map<std::uint64_t, Span> spans_;  // By origin.
};

// What a system call is about to do to the program's addresses.
struct Remapping {
    std::array<PageRange, 2> dropped{};
    PageRange moved{};  // To the address that the call returns, which may be the same.
    enum class Effect : std::uint8_t { unmaps, empties_private, punches_file } effect = Effect::unmaps;
};

// All the pins of the process. Needs the control lock, except where it says otherwise. It never calls the program's
// allocator, inside which it may be running.
class Pins {
public:
    // From any thread, without the lock.
    [[nodiscard]] bool touches(PageRange range) const noexcept;

    template <class Visit>
    void for_each_in(PageRange range, Visit visit) const {
        find_in(range, [&](Span& span) { return visit(span), false; });
    }
    // Those that the change would take from their addresses.
    template <class Visit>
    void for_each_hit_by(const Remapping& change, Visit visit) const {
        for (const PageRange range : {change.dropped[0], change.dropped[1], change.moved}) {
            for_each_in(range, [&](Span& span) {
                if (change.effect != Remapping::Effect::empties_private || !span.pin->shared_) visit(span, range);
            });
        }
    }

    // Sets pinned pages aside, for a change that follows at once. Nothing may be using their old addresses.
    void prepare(const Remapping& change) noexcept;
    // One of these two comes next.
    void commit(const Remapping& change, std::uint64_t moved_to) noexcept;
    void roll_back() noexcept;

    // Without the lock, for a munmap that cannot have it: the range stays mapped until it is taken. False if too many
    // do.
    bool postpone(PageRange range) noexcept;
    [[nodiscard]] std::optional<PageRange> oldest_postponed() const noexcept;
    void drop_postponed() noexcept;

    void after_fork_child() noexcept { busy_ = false; }
    // In a new child. `on_lost` is given each pin with pages that it has not got, as after MADV_DONTFORK.
    void find_uninherited(void (*on_lost)(Pin&)) noexcept;

    std::atomic<bool> any_protected{false};  // It may be read without the lock.

private:
    friend class Pin;
    class Exclusive;

    // The first span in the range for which `wanted` is true, or null.
    template <class Predicate>
    Span* find_in(PageRange range, Predicate wanted) const {
        if (range.length() == 0) return nullptr;
        for (auto entry = index_.begin(); entry != index_.end();) {
            const unsigned width = entry->first.first;
            const std::uint64_t longest = (1ULL << width) - 1;
            for (entry = index_.lower_bound({width, range.start > longest ? range.start - longest : 0});
                 entry != index_.end() && entry->first < std::pair(width, range.end); ++entry) {
                if (entry->second->now.end > range.start && wanted(*entry->second)) return entry->second;
            }
            entry = index_.lower_bound({width + 1, 0});
        }
        return nullptr;
    }

    void add(Pin& pin, std::uint64_t origin, PageRange now, Span::Place place);
    void relist(Span& span, PageRange now) noexcept;
    void split(Span& span, std::uint64_t at);
    void keep(PageRange range, Remapping::Effect effect);
    void follow(PageRange from, std::uint64_t to, Span::Place place, bool shared_too);
    void release(PageRange aside, SpentPages* later = nullptr) const noexcept;

    mutable std::atomic<bool> busy_{false};
    PagePool pool_;
    Span::Index index_{pool_.resource()};
    std::pmr::vector<Span*> found_{pool_.resource()};
    std::pmr::vector<KeptPages> kept_{pool_.resource()};
    bool kept_all_ = true;
    std::array<PageRange, 64> postponed_{};
    std::atomic<std::uint32_t> postponed_count_{0};
    std::atomic<bool> any_{false};  // There has been a pin.
};

}  // namespace anyverbs::nic
