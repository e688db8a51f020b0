#include "nic/inspect/check/peers.hpp"

#include <memory>

#include "nic/inspect/check/checker.hpp"
#include "nic/objects/queue_pair.hpp"

namespace anyverbs::nic::check {
namespace {

bool has_visible_peer(const QueuePair& owner) noexcept {
    return !is_addressed(owner.transport()) && owner.transport() != TransportType::raw &&
           owner.path().destination < wire_port;
}

// Null unless it is connected to the owner.
std::shared_ptr<ResponderRecord> record_of_peer(const QueuePair& owner) noexcept {
    const std::uint32_t peer = owner.attributes().dest_qp_num;
    auto record = owner.core().fabric->foreign_record(peer).record;
    // Pairs with the release store that opens the gate.
    const bool connected =
        record && record->gate.load(std::memory_order_acquire) == queue_address(owner.path().destination, peer) &&
        record->peer == queue_address(owner.device().port(), owner.number());
    return connected ? record : nullptr;
}

template <class... Arguments>
void report(Checker& checker, QueuePair& owner, const Stack* posted,
            fmt::format_string<std::uint32_t, std::uint32_t, Arguments...> text, Arguments... arguments) noexcept {
    checker.findings.add<std::uint32_t, std::uint32_t, Arguments...>(
        Severity::error, FindingKind::peer_mismatch,
        {{"posted", posted}, {"created", checker.handles.creation_of(owner.verbs())}}, text, owner.number(),
        owner.attributes().dest_qp_num, arguments...);
}

}  // namespace

bool compare_connection(Checker& checker, QueuePair& owner, const Stack* posted, bool idle) noexcept {
    if (!has_visible_peer(owner)) return true;
    const auto peer = record_of_peer(owner);
    if (!peer) return false;
    const int mtu = owner.attributes().path_mtu;
    if (peer->mtu != mtu) {
        report<std::uint32_t, std::uint32_t>(
            checker, owner, posted,
            "qp {:#x} and its peer qp {:#x} have a path_mtu of {} and {} bytes. Any message longer than the smaller "
            "will fail. Give both the smaller active_mtu",
            bytes_of(mtu), bytes_of(peer->mtu & 7));
        return true;
    }
    if (!is_reliable(owner.transport())) return true;
    const std::uint64_t position = peer->position;
    if (idle && position != position_at(owner.requester().psn(), 0) && static_cast<std::uint32_t>(position) == 0) {
        report<std::uint32_t, std::uint32_t>(
            checker, owner, posted,
            "qp {:#x} and its peer qp {:#x} disagree on the sequence number: sq_psn is {:#x}, and the peer's rq_psn is "
            "{:#x}. "
            "Hardware times out, or takes the requests for duplicates. Exchange the numbers",
            owner.requester().psn(), psn_at(position));
    }
    return idle || owner.traffic().requests != 0;
}

bool compare_read_depth(Checker& checker, QueuePair& owner, const Stack* posted) noexcept {
    if (!has_visible_peer(owner)) return true;
    const auto peer = record_of_peer(owner);
    if (!peer) return false;
    if (const int depth = owner.attributes().max_rd_atomic; depth > peer->read_depth) {
        report<int, int>(checker, owner, posted,
                         "qp {:#x} and its peer qp {:#x} disagree on the read depth: max_rd_atomic is {}, and the "
                         "peer's max_dest_rd_atomic "
                         "only {}. Hardware fails when more reads and atomics than that are under way. Lower the one, "
                         "or raise the other",
                         depth, peer->read_depth);
    }
    return true;
}

void report_disagreement(Checker& checker, std::uint32_t qpn, std::string_view cause) noexcept {
    const auto* owner = static_cast<const QueuePair*>(checker.core.queues.find_qp(qpn));
    checker.findings.add(
        Severity::error, FindingKind::peer_mismatch,
        {{"created", owner != nullptr ? checker.handles.creation_of(owner->handle_address()) : nullptr}},
        "qp {:#x} and its peer disagree: {}", qpn, cause);
}

}  // namespace anyverbs::nic::check
