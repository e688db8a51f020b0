// The system calls that take pages from an address. Where those are registered, their regions keep them.
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <optional>

#include "nic/assembly/guest/guest.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/memory/address_space.hpp"
#include "nic/objects/completion_queue.hpp"

namespace anyverbs::nic::guest {
namespace {

constexpr int dont_need_locked = 24;  // MADV_DONTNEED_LOCKED, from Linux 5.18.
constexpr int install_guard = 102;    // MADV_GUARD_INSTALL, from Linux 6.13.

// The caller may be an allocator that is locked, or a collector that has suspended all other threads, and the holder of
// the control lock may be waiting for it. So we wait only so long. Time for which we are stopped does not count.
constexpr long pause_ns = 50'000;
constexpr int few_pauses = 500;
constexpr int many_pauses = 30'000;

// Empty for arguments that the kernel will refuse.
PageRange pages_at(std::uint64_t address, std::uint64_t length) noexcept {
    const PageRange pages = PageRange::around(address, length);
    return pages.start == address && pages.end >= pages.start ? pages : PageRange{};
}

struct Plan {
    const char* name = nullptr;
    Remapping change{};
};

Plan plan_mremap(const SystemCall& call) noexcept {
    const PageRange old = pages_at(call.arguments[0], call.arguments[1]);
    const std::uint64_t length = PageRange::around(0, call.arguments[2]).end;
    if (length == 0) return {};
    const auto flags = static_cast<int>(call.arguments[3]);
    const PageRange kept{old.start, old.start + std::min(length, old.length())};
    const PageRange replaced = (flags & MREMAP_FIXED) != 0 ? pages_at(call.arguments[4], length) : PageRange{};
    if (replaced.overlaps(old)) return {};
    const bool may_move = (flags & MREMAP_MAYMOVE) != 0 && (length > old.length() || flags != MREMAP_MAYMOVE);
    return {"mremap", {.dropped = {PageRange{kept.end, old.end}, replaced}, .moved = may_move ? kept : PageRange{}}};
}

Plan plan_madvise(const SystemCall& call) noexcept {
    const auto advice = static_cast<int>(call.arguments[2]);
    const bool empties =
        advice == MADV_DONTNEED || advice == MADV_FREE || advice == dont_need_locked || advice == install_guard;
    if (!empties && advice != MADV_REMOVE) return {};
    using enum Remapping::Effect;
    return {"madvise",
            {.dropped = {pages_at(call.arguments[0], call.arguments[1])},
             .effect = advice == MADV_REMOVE     ? punches_file
                       : advice == install_guard ? unmaps
                                                 : empties_private}};
}

Plan plan_brk(std::uint64_t wanted) noexcept {
    if (wanted == 0) return {};
    const std::uint64_t end = PageRange::around(0, direct_call(SYS_brk, 0)).end;
    return {"brk", {.dropped = {PageRange{std::min(PageRange::around(0, wanted).end, end), end}}}};
}

Plan plan_shmat(const SystemCall& call) noexcept {
    shmid_ds segment{};
    if ((call.arguments[2] & SHM_REMAP) == 0 || direct_call(SYS_shmctl, call.arguments[0], IPC_STAT, &segment) != 0)
        return {};
    return {"shmat", {.dropped = {pages_at(PageRange::around(call.arguments[1], 0).start, segment.shm_segsz)}}};
}

Plan plan(const SystemCall& call) noexcept {
    const auto& arguments = call.arguments;
    switch (call.number) {
        case SYS_munmap: return {"munmap", {.dropped = {pages_at(arguments[0], arguments[1])}}};
        case SYS_mmap:
            if ((arguments[3] & (MAP_FIXED | MAP_FIXED_NOREPLACE)) != MAP_FIXED) return {};
            return {"mmap", {.dropped = {pages_at(arguments[0], arguments[1])}}};
        case SYS_mremap: return plan_mremap(call);
        case SYS_madvise: return plan_madvise(call);
        case SYS_brk: return plan_brk(arguments[0]);
        case SYS_shmat: return plan_shmat(call);
        default: return {"shmdt", {.dropped = {pages_at(arguments[0], length_of_segment(arguments[0]))}}};
    }
}

bool took_effect(const SystemCall& call, long result) noexcept {
    if (call.number == SYS_brk) return static_cast<std::uint64_t>(result) == call.arguments[0];
    return result >= 0 || (call.number == SYS_madvise && result == -ENOMEM);  // That only reports a hole in the range.
}

// With all workers.
long carry_out(Registry& nic, const SystemCall& call, const Plan& planned, const check::Stack& stack) noexcept {
    const Remapping& change = planned.change;
    nic.pins.for_each_hit_by(change, [&](const Span& span, PageRange) { nic.core.keys.displace(*span.pin); });
    auto& queues = nic.payload_holders;
    for (PayloadHolder* listed = queues.first(); listed != nullptr; listed = queues.after(*listed))
        listed->queue.deliver_payloads();
    nic.pins.prepare(change);
    const long result = call.make();
    if (!took_effect(call, result)) {
        nic.pins.roll_back();
        return result;
    }
    const std::uint64_t moved_to = call.number == SYS_mremap ? result : change.moved.start;
    if (check::Checker* checker = check::Checker::if_any()) {
        Remapping taken = change;
        if (moved_to == change.moved.start) taken.moved = {};
        nic.pins.for_each_hit_by(taken, [&](const Span& span, PageRange range) {
            if (span.place != Span::Place::with_program || span.pin->region_key == 0) return;
            const PageRange lost{std::max(span.now.start, range.start), std::min(span.now.end, range.end)};
            checker->regions.on_unmapped({span.pin->region_key, span.origin + (lost.start - span.now.start),
                                          lost.length(), planned.name, stack});
        });
    }
    nic.pins.commit(change, moved_to);
    return result;
}

// What the kernel itself may answer, and leave the memory as it is.
long decline(const SystemCall& call, const Plan& planned) noexcept {
    if (call.number == SYS_brk) return direct_call(SYS_brk, 0);
    if (call.number == SYS_munmap)
        return Nic::existing().registry.pins.postpone(planned.change.dropped[0]) ? 0 : -ENOMEM;
    return -EAGAIN;
}

// If the lock cannot be had, a copy finds out by its fault.
std::optional<long> change_protection(const SystemCall& call) noexcept {
    Pins& pins = Nic::existing().registry.pins;
    const PageRange range = pages_at(call.arguments[0], call.arguments[1]);
    const std::uint64_t rights = call.arguments[2] & (PROT_READ | PROT_WRITE);
    const bool opens = rights == (PROT_READ | PROT_WRITE);
    if ((opens && !pins.any_protected) || !pins.touches(range)) return std::nullopt;
    if (!opens && (call.arguments[2] & PROT_EXEC) != 0) note_executable_pages();
    const Exclusive guard(Nic::existing().core, few_pauses, pause_ns);
    if (!guard) return std::nullopt;
    pins.for_each_in(range, [&](const Span& span) {
        if (opens || span.pin->was_protected || (rights == PROT_READ && !span.pin->is_writable())) return;
        pins.any_protected = span.pin->was_protected = true;
        Nic::existing().core.keys.displace(*span.pin);
    });
    return call.make();
}

// The kernel keeps pinned pages that the program has only offered to give up, and refuses to drop locked ones.
std::optional<long> advice_without_effect(const SystemCall& call, PageRange range) noexcept {
    const auto advice = static_cast<int>(call.arguments[2]);
    if (advice != MADV_DONTNEED && advice != MADV_FREE) return std::nullopt;
    if (direct_call(SYS_msync, range.start, range.length(), MS_INVALIDATE) == -EBUSY) return -EINVAL;
    return advice == MADV_FREE ? std::optional(0L) : std::nullopt;
}

// Freeing a gigabyte takes a tenth of a second, and the part that no region has need not hold up the workers.
void free_unpinned_pages(PageRange range) noexcept {
    constexpr std::uint64_t step = 2 << 20;
    for (; range.length() > step; range.start += step) {
        if (!Nic::existing().registry.pins.touches({range.start, range.start + step}))
            direct_call(SYS_madvise, range.start, step, MADV_DONTNEED);
    }
}

[[gnu::noinline]] long keep_pages(const SystemCall& call, const Plan& planned) noexcept {
    if (call.number == SYS_madvise) {
        if (const auto result = advice_without_effect(call, planned.change.dropped[0])) return *result;
    }
    if (call.number == SYS_munmap || (call.number == SYS_madvise && call.arguments[2] == MADV_DONTNEED))
        free_unpinned_pages(planned.change.dropped[0]);
    const check::Stack stack = check::Checker::if_any() != nullptr ? check::unwind() : check::Stack{};
    const Exclusive guard(Nic::existing().core,
                          call.number == SYS_brk || call.number == SYS_munmap ? few_pauses : many_pauses, pause_ns);
    if (!guard) return decline(call, planned);
    finish_unmappings(Nic::existing().registry);
    return carry_out(Nic::existing().registry, call, planned, stack);
}

}  // namespace

std::optional<long> on_memory_call(const SystemCall& call) noexcept {
    if (call.number == SYS_mprotect || call.number == SYS_pkey_mprotect) return change_protection(call);
    const Plan planned = plan(call);
    const Pins& pins = Nic::existing().registry.pins;
    const Remapping& change = planned.change;
    if (!pins.touches(change.dropped[0]) && !pins.touches(change.dropped[1]) && !pins.touches(change.moved))
        return std::nullopt;
    return keep_pages(call, planned);
}

void finish_unmappings(Registry& registry) noexcept {
    for (; const auto range = registry.pins.oldest_postponed(); registry.pins.drop_postponed()) {
        const SystemCall call{SYS_munmap, {range->start, range->length()}};
        carry_out(registry, call, plan(call), {});
    }
}

}  // namespace anyverbs::nic::guest
