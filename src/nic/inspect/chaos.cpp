#include "nic/inspect/chaos.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "nic/base/dice.hpp"
#include "nic/base/supervised.hpp"
#include "nic/inspect/check/buffers.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {
namespace {

using settings::Liberty;

constexpr std::uint64_t usual_delay_ns = 30'000;
constexpr std::uint64_t long_delay_ns = 1'000'000;
constexpr std::uint32_t line = 64;  // A card stores each aligned one whole, and programs count on that.

// A quarter are prompt, and one in 128 is long.
std::uint64_t delay_from(std::uint64_t bits) noexcept {
    if (bits % 4 == 0) return 0;
    return 1000 + (bits >> 16) % (bits % 128 == 1 ? long_delay_ns : usual_delay_ns);
}

// A write that is out of bounds must fail whole. The keys of another host cannot be seen.
bool may_be_out_of_bounds(const QpContext& owner, const Work& work) noexcept {
    if ((is_addressed(owner.transport()) ? work.path : owner.path()).destination >= wire_port) return false;
    const std::uint32_t holder =
        owner.transport() == TransportType::rc ? owner.attributes().dest_qp_num : work.remote_queue;
    const auto key = owner.core().fabric->foreign_key(holder, work.key);
    return !key || !key->covers(work.remote_address, work.length);
}

bool is_plain(const Work& work, Operation operation) noexcept {
    return work.operation == operation && (work.marks & ~(Work::wqe | Work::from_ring)) == 0 &&
           (work.flags & Request::with_immediate) == 0 && work.status == IBV_WC_SUCCESS && work.length != 0;
}

// If one of two requests fails, their order decides which is blamed. The keys of another host cannot be seen.
bool is_sure_to_succeed(const QpContext& owner, Work& work) noexcept {
    const std::uint32_t peer = owner.attributes().dest_qp_num;
    const std::uint32_t right = right_needed(work.operation);
    const auto is_good = [&](const ibv_sge& entry) {
        return owner.worker().keys.find(entry, owner.pdn(), fetches(work.operation) ? IBV_ACCESS_LOCAL_WRITE : 0) !=
               nullptr;
    };
    if (owner.path().destination >= wire_port || !std::ranges::all_of(check::buffers_of(owner, work), is_good))
        return false;
    const auto record = owner.core().fabric->foreign_record(peer).record;
    const auto key = owner.core().fabric->foreign_key(peer, work.key);
    return record && key && record->gate != 0 && (record->access & right) != 0 && record->read_depth != 0 &&
           record->mtu == owner.attributes().path_mtu &&
           check_key(*key, {work.key, record->pdn, peer, right, work.remote_address, work.length}) == KeyFault::none;
}

std::size_t size_of_entry(const QpContext& owner, const Work& work) noexcept {
    if (work.is(Work::wqe)) return sizeof work + owner.wqe_format().length_of(work.data());
    return sizeof work + (work.is_inline ? work.length : work.num_sge * sizeof(ibv_sge));
}

}  // namespace

bool Chaos::makes_way(const QpContext& owner, const Work& work, std::uint32_t position) const noexcept {
    return settings_.allows(Liberty::read_order) && owner.transport() == TransportType::rc &&
           is_plain(work, Operation::read) && roll(~settings_.seed, owner.ordinal(), position) % 2 != 0;
}

std::uint64_t Chaos::delay_ns(const QpContext& owner, std::uint32_t position) const noexcept {
    // A read can be overtaken only if the next request is posted before it starts.
    if (!settings_.allows(Liberty::late_work))
        return makes_way(owner, owner.send_queue().at(position), position) ? usual_delay_ns : 0;
    const std::uint64_t delay = delay_from(roll(settings_.seed, owner.ordinal(), position));
    if (delay != 0) note_taken(Liberty::late_work);
    return delay;
}

// A program waits for the completion of a write with immediate data, so its order cannot matter.
void Chaos::split(const QpContext& owner, Work& work, std::uint32_t position) const noexcept {
    const auto to_boundary = static_cast<std::uint32_t>(line - work.remote_address % line);
    if (!settings_.allows(Liberty::write_order) || work.operation != Operation::write ||
        (work.flags & Request::with_immediate) != 0 || work.length <= to_boundary || work.status != IBV_WC_SUCCESS ||
        !is_reliable(owner.transport()))
        return;
    const std::uint64_t bits = roll(~settings_.seed, owner.ordinal(), position);
    if (bits % 2 == 0 || may_be_out_of_bounds(owner, work)) return;
    const std::uint32_t lines = (work.length - to_boundary + line - 1) / line;
    work.front_length = to_boundary + static_cast<std::uint32_t>((bits >> 8) % lines) * line;
    work.remote_address += work.front_length;
    work.length -= work.front_length;
    work.marks |= Work::partial;
    note_taken(Liberty::write_order);
}

bool Chaos::is_to_be_overtaken(const QpContext& owner, Work& work, std::uint32_t position) const noexcept {
    const SendQueue& queue = owner.send_queue();
    if (!makes_way(owner, work, position) || position + 1 == queue.posted() || owner.state() != IBV_QPS_RTS ||
        owner.attributes().max_rd_atomic == 0)
        return false;
    Work& write = queue.at(position + 1);
    return is_plain(write, Operation::write) && !write.fenced && is_sure_to_succeed(owner, work) &&
           is_sure_to_succeed(owner, write);
}

// The entry keeps what its completion needs, in case the peer dies meanwhile.
void Chaos::let_overtake(QpContext& owner, Work& work, std::uint32_t position) {
    const Work& write = owner.send_queue().at(position + 1);
    const auto* entry = reinterpret_cast<const std::byte*>(&work);
    overtaken_[&owner].assign(entry, entry + size_of_entry(owner, work));
    const Work read = work;
    std::memcpy(&work, &write, size_of_entry(owner, write));
    work.wr_id = read.wr_id;
    work.ring_index = read.ring_index;
    work.front_length = 0;
    work.marks = Work::partial | (write.marks & Work::wqe) | (read.marks & Work::from_ring);
    note_taken(Liberty::read_order);
}

void Chaos::turn_to_rest(const QpContext& owner, Work& work, std::uint32_t position) noexcept {
    if (work.front_length == 0) {  // The whole write has gone ahead of a read.
        const std::vector<std::byte>& read = overtaken_.find(&owner)->second;
        std::memcpy(&work, read.data(), read.size());
        owner.send_queue().at(position + 1).length = 0;  // Only its completion is left to come.
        return;
    }
    work.marks &= ~Work::partial;
    work.remote_address -= work.front_length;
    work.length = work.front_length;
}

void Chaos::garble(ibv_wc& failure) noexcept {
    if (!settings_.allows(Liberty::error_fields)) return;
    constexpr std::array opcodes{IBV_WC_SEND, IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_RECV};
    const std::uint64_t bits = roll(settings_.seed, UINT64_MAX, failures_++);
    failure.opcode = opcodes[bits % opcodes.size()];
    failure.byte_len = static_cast<std::uint32_t>(bits >> 32);
    failure.imm_data = static_cast<std::uint32_t>(bits >> 24);
    failure.src_qp = static_cast<std::uint32_t>(bits >> 16) & low_24_bits;
    failure.slid = failure.pkey_index = static_cast<std::uint16_t>(bits >> 8);
    failure.sl = failure.dlid_path_bits = static_cast<std::uint8_t>(bits >> 2);
    note_taken(Liberty::error_fields);
}

std::uint32_t Chaos::visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready) {
    if (!settings_.allows(Liberty::late_completions)) return ready;
    Lateness& late = queues_[&queue];
    if (late.disconnections != disconnections_) late = {head + ready, 0, disconnections_};
    if (late.shown_end - head - 1 >= ready) {
        const std::uint64_t bits = roll(settings_.seed, 0, head);
        const std::uint64_t now = now_ns();
        if (late.show_at_ns == 0) late.show_at_ns = now + delay_from(bits);
        if (now < late.show_at_ns) {
            note_taken(Liberty::late_completions);
            return 0;
        }
        late = {head + std::min(ready, 1 + static_cast<std::uint32_t>(bits >> 59)), 0, disconnections_};
    }
    return late.shown_end - head;
}

}  // namespace anyverbs::nic
