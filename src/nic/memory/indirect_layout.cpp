#include "nic/memory/indirect_layout.hpp"

#include <algorithm>

#include "nic/base/explain.hpp"
#include "nic/memory/io_vector.hpp"
#include "nic/memory/key_table.hpp"
#include "nic/protocol/key_record.hpp"

namespace anyverbs::nic {
namespace {

// Counts the indirect keys that this thread is following, one inside another.
class Nesting {
public:
    Nesting() noexcept { ++levels; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --levels; }

    static bool allowed(std::uint32_t for_qpn) noexcept {
        constexpr int deepest = IndirectLayout::deepest_nesting;
        return levels <= deepest ||
               explained(false, "qp {:#x}: indirect keys are nested more than {} deep, or in a loop", for_qpn, deepest);
    }

private:
    static inline thread_local int levels = 0;
};

}  // namespace

IndirectLayout::Cursor IndirectLayout::seek(std::uint64_t offset) const noexcept {
    const std::uint64_t within = offset % round_length_;
    const auto entry =
        static_cast<std::uint32_t>(std::upper_bound(ends_.begin(), ends_.begin() + count_, within) - ends_.begin());
    return {offset / round_length_, entry, within - (ends_[entry] - entries_[entry].length)};
}

// The indirect key's own rights are what a peer is held to. The keys behind it need only the local ones.
bool IndirectLayout::resolve_part(const Cursor& at, std::uint32_t length, bool writing, IoVector& iov,
                                  std::uint32_t for_qpn) const noexcept {
    const Entry& entry = entries_[at.entry];
    const KeyUse use{.key = entry.key,
                     .pdn = pdn_,
                     .access = writing ? std::uint32_t{IBV_ACCESS_LOCAL_WRITE} : 0,
                     .iova = entry.address + at.round * entry.stride + at.within,
                     .length = length};
    return Nesting::allowed(for_qpn) && keys_.resolve(use, 0, length, iov, for_qpn);
}

bool IndirectLayout::resolve(std::uint64_t offset, std::uint32_t length, bool writing, IoVector& iov,
                             std::uint32_t for_qpn) const noexcept {
    if (length == 0) return true;
    const Nesting nesting;
    const Cursor at = seek(offset);
    if (length <= entries_[at.entry].length - at.within) return resolve_part(at, length, writing, iov, for_qpn);
    iov.add({this, offset, for_qpn}, length);
    return true;
}

template <class Copy>
bool IndirectLayout::walk(std::uint64_t offset, std::uint32_t length, bool writing, std::uint32_t for_qpn,
                          Copy copy) const noexcept {
    const Nesting nesting;
    Cursor at = seek(offset);
    for (std::uint32_t done = 0; done < length;) {
        const auto part = std::min(length - done, static_cast<std::uint32_t>(entries_[at.entry].length - at.within));
        IoVector iov;
        if (part != 0 && (!resolve_part(at, part, writing, iov, for_qpn) || !copy(iov, done, part))) return false;
        done += part;
        at = at.entry + 1 == count_ ? Cursor{at.round + 1, 0, 0} : Cursor{at.round, at.entry + 1, 0};
    }
    return true;
}

bool IndirectLayout::gather(std::uint64_t offset, std::byte* to, std::uint32_t length,
                            std::uint32_t for_qpn) const noexcept {
    return walk(offset, length, false, for_qpn, [to](const IoVector& iov, std::uint32_t done, std::uint32_t part) {
        return iov.gather_in_order(to + done, part);
    });
}

bool IndirectLayout::scatter(std::uint64_t offset, const std::byte* from, std::uint32_t length,
                             std::uint32_t for_qpn) const noexcept {
    return walk(offset, length, true, for_qpn, [from](const IoVector& iov, std::uint32_t done, std::uint32_t part) {
        return iov.scatter(from + done, part);
    });
}

}  // namespace anyverbs::nic
