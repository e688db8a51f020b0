#include "nic/inspect/check/fences.hpp"

#include <iterator>
#include <span>

#include "nic/inspect/check/buffers.hpp"
#include "nic/inspect/check/findings.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/diagnosis.hpp"

namespace anyverbs::nic::check {
namespace {

constexpr std::size_t fewest_to_prune = 256;

std::uint64_t remote_key(const QueuePair& owner, const Work& work, std::uint32_t key) noexcept {
    return owner.transport() == TransportType::dc ? std::uint64_t{work.remote_queue} << 32 | key : key;
}

// Nothing unless it is of a region.
std::optional<std::uint64_t> start_of(const QueuePair& owner, const ibv_sge& entry) noexcept {
    const KeyRecord& key = owner.core().keys.record(entry.lkey);
    if (key.key != entry.lkey || key.kind != KeyKind::region) return std::nullopt;
    return key.translate(entry.addr);
}

}  // namespace

std::optional<Fences::Fetch> Fences::follow(Findings& findings, const QueuePair& owner, Work& work,
                                            std::uint32_t position, const Stack* posted) {
    // SRD has neither an order nor a fence.
    if (!owner.requester().keeps_order()) return std::nullopt;
    if (work.fenced) uses_.clear();

    std::optional<Fetch> source;
    if (!fetches(work.operation)) {
        for (const ibv_sge& entry : buffers_of(owner, work)) {
            const auto start = start_of(owner, entry);
            if (start && !source) source = user_of({Space::local_bytes, 0, *start, entry.length});
        }
    }
    const bool changes_remote_bytes = (right_needed(work.operation) & remote_changes) != 0;
    if (const auto read = changes_remote_bytes ? user_of({Space::remote_bytes, remote_key(owner, work, work.key),
                                                          work.remote_address, work.length})
                                               : std::nullopt) {
        findings.add(
            Severity::advice, FindingKind::missing_fence,
            {{"posted", posted}, {"the earlier work was posted", read->posted}},
            "qp {:#x}: the {} with wr_id {} changes remote bytes, from {:#x}, that the RDMA read with wr_id {} "
            "has yet to fetch. On hardware the read may get the new ones. Set IBV_SEND_FENCE on the later "
            "request, unless the data does not matter",
            owner.number(), name_of(work.operation), wr_id_text(work.wr_id).view(), work.remote_address,
            wr_id_text(read->wr_id).view());
    }
    const bool invalidates_remotely = work.operation == Operation::send && (work.flags & Request::with_invalidate) != 0;
    if (const auto user = invalidates_remotely
                              ? user_of({Space::remote_key, remote_key(owner, work, work.immediate), 0})
                          : work.operation == Operation::invalidate ? user_of({Space::local_key, work.immediate, 0})
                                                                    : std::nullopt) {
        findings.add(Severity::error, FindingKind::missing_fence,
                     {{"posted", posted}, {"the earlier work was posted", user->posted}},
                     "qp {:#x}: the request with wr_id {} invalidates key {:#x}, which the {} with wr_id {} has yet to "
                     "use. On hardware that may then fail. Set IBV_SEND_FENCE on the later request",
                     owner.number(), wr_id_text(work.wr_id).view(), work.immediate, name_of(user->operation),
                     wr_id_text(user->wr_id).view());
    }
    if (fetches(work.operation) && work.length != 0)
        remember(owner, work, {work.wr_id, posted, position, work.operation});
    return source;
}

void Fences::remember(const QueuePair& owner, Work& work, const Fetch& fetch) {
    if (uses_.empty()) first_waiting_ = fetch.position;
    newest_ = fetch.position;
    if (uses_.size() >= prune_at_) {
        std::erase_if(uses_, [this](const auto& use) { return has_started(use.second.by.position); });
        prune_at_ = 2 * uses_.size() + fewest_to_prune;
    }
    for (const ibv_sge& entry : buffers_of(owner, work)) {
        const auto start = start_of(owner, entry);
        add(start ? Range{Space::local_bytes, 0, *start, entry.length} : Range{Space::local_key, entry.lkey, 0}, fetch);
    }
    // The responder carries out an atomic in its turn, so later requests cannot overtake it there.
    if (work.operation != Operation::read) return;
    add({Space::remote_bytes, remote_key(owner, work, work.key), work.remote_address, work.length}, fetch);
    add({Space::remote_key, remote_key(owner, work, work.key), 0}, fetch);
}

// It replaces those that it overlaps, which can only hide a finding.
void Fences::add(const Range& range, const Fetch& fetch) {
    if (range.length == 0) return;
    for (auto older = last_overlap(range); older != uses_.end(); older = last_overlap(range)) uses_.erase(older);
    uses_.insert({{{range.space, range.key}, range.start}, {range.start + range.length, fetch}});
}

Fences::Uses::iterator Fences::last_overlap(const Range& range) noexcept {
    const std::pair space(range.space, range.key);
    const auto next = uses_.lower_bound({space, range.start + range.length});
    if (range.length == 0 || next == uses_.begin()) return uses_.end();
    const auto last = std::prev(next);
    return last->first.first == space && last->second.end > range.start ? last : uses_.end();
}

std::optional<Fences::Fetch> Fences::user_of(const Range& range) noexcept {
    for (auto use = last_overlap(range); use != uses_.end(); use = last_overlap(range)) {
        if (!has_started(use->second.by.position)) return use->second.by;
        uses_.erase(use);
    }
    return std::nullopt;
}

}  // namespace anyverbs::nic::check
