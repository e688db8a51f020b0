#include "nic/profiles/efa/send_entry.hpp"

#include <endian.h>

#include <cstring>
#include <span>

#include "nic/base/explain.hpp"
#include "nic/profiles/efa/address_numbers.hpp"

namespace anyverbs::nic::efa {
namespace {

Work work_for(const SendEntry& entry, Operation operation) noexcept {
    return {.wr_id = entry.request_id,
            .operation = operation,
            .signalled = (entry.handling & SendEntry::wants_completion) != 0,
            .marks = Work::from_ring};
}

// These two give the cause of a failure, or null.
const char* check_header(const SendEntry& entry, EntryPlace place, const QpContext& owner) noexcept {
    const auto operation = static_cast<RingOperation>(entry.form & SendEntry::operation_bits);
    constexpr unsigned whole = SendEntry::first | SendEntry::last;
    if ((entry.form & (SendEntry::is_header | SendEntry::is_extended)) != SendEntry::is_header)
        return "ctrl1 must have bit 7 set and bit 6 clear. Was the entry written before the doorbell?";
    if (((entry.handling & SendEntry::phase) != 0) != place.phase)
        return "its phase is wrong. That starts at 0, and changes each time that the ring wraps";
    if ((entry.handling & whole) != whole) return "ctrl2 must mark it as both the first and the last";
    if (operation > RingOperation::write) return "its operation is not a send, a read or a write";
    if (operation != RingOperation::send && owner.transport() != TransportType::srd) return "UD has only sends";
    if (operation == RingOperation::read && (entry.form & (SendEntry::with_immediate | SendEntry::is_inline)) != 0)
        return "a read has no immediate, and is not inline";
    return nullptr;
}

const char* read_payload(const SendEntry& entry, EntryPlace place, const QpContext& owner, Work& work) noexcept {
    const bool is_send = work.operation == Operation::send;
    const auto local = std::span(entry.buffers).subspan(is_send ? 0 : 1);
    std::uint64_t length = entry.count;
    work.is_inline = (entry.form & SendEntry::is_inline) != 0;
    if (work.is_inline) {
        if (!is_send && !owner.options().inline_writes) return "an inline write needs EFADV_QP_FLAGS_INLINE_WRITE";
        if (length > (place.length == sizeof entry ? caps.max_inline : narrow_inline))
            return "its inline data is longer than the 32 bytes of an entry, or the 80 of a wide one";
        std::memcpy(work.data(), local.data(), length);
    } else {
        if (entry.count > (is_send ? caps.max_sge : caps.max_rdma_sge))
            return "a send has up to two buffers, and a read or a write one";
        work.num_sge = static_cast<std::uint8_t>(entry.count);
        for (std::uint32_t i = 0; i != entry.count; ++i)
            work.sges()[i] = {local[i].address, local[i].length,
                              owner.core().keys.lengthen(local[i].key & low_24_bits)};
        length = length_of(work.sges());
    }
    owner.send_queue().set_length(work, length, owner.number());
    if (is_send) return nullptr;
    const RingBuffer& remote = entry.buffers[0];
    work.remote_address = remote.address;
    work.key = remote.key;
    if (remote.length != length) {
        work.status =
            explained(IBV_WC_LOC_LEN_ERR, "qp {:#x}: the entry with req_id {} has {} local bytes, and {} remote ones",
                      owner.number(), entry.request_id, length, remote.length);
    }
    return nullptr;
}

void read_destination(const SendEntry& entry, const QpContext& owner, Work& work) noexcept {
    work.remote_queue = entry.destination;
    work.access_key = entry.qkey;
    try {
        if (const auto gid = gid_of(owner.core(), entry.address_number)) {
            work.path = owner.device().resolve({.grh = {.dgid = *gid}, .is_global = 1, .port_num = 1});
            return;
        }
    } catch (const std::exception&) {  // No handle can have been made for it.
    }
    work.status =
        explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: no address handle has the number {}. Take it from efadv_query_ah",
                  owner.number(), entry.address_number);
}

}  // namespace

void read_entry(const SendEntry& entry, EntryPlace place, const QpContext& owner, Work& work) noexcept {
    constexpr std::array operations{Operation::send, Operation::read, Operation::write};
    if (const char* cause = check_header(entry, place, owner)) return reject_entry(entry, owner, cause, work);
    work = work_for(entry, operations[entry.form & SendEntry::operation_bits]);
    if ((entry.form & SendEntry::with_immediate) != 0) work.flags = Request::with_immediate;
    work.immediate = htobe32(entry.immediate);
    if (const char* cause = read_payload(entry, place, owner, work)) return reject_entry(entry, owner, cause, work);
    read_destination(entry, owner, work);
}

void reject_entry(const SendEntry& entry, const QpContext& owner, const char* cause, Work& work) noexcept {
    work = work_for(entry, Operation::nop);
    work.status = explained(IBV_WC_LOC_QP_OP_ERR, "qp {:#x}: the entry with req_id {} is malformed: {}", owner.number(),
                            entry.request_id, cause);
}

}  // namespace anyverbs::nic::efa
