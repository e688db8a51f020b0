#include "api/triggered/efa_queues.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "anyverbs/vendors/efa.hpp"

namespace anyverbs::detail {
namespace {

namespace format = ring::efa;
using ring::Unit;

constexpr std::uint32_t entry_length = 4 * sizeof(Unit);
constexpr std::uint32_t most_inlined = 2 * sizeof(Unit);

bool is_send(ibv_wr_opcode opcode) { return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM; }
bool is_write(ibv_wr_opcode opcode) { return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM; }

std::span<const ibv_sge> pieces_of(const ibv_send_wr& request) {
    return {request.sg_list, static_cast<std::size_t>(request.num_sge)};
}

std::uint64_t length_of(const ibv_send_wr& request) {
    const auto pieces = pieces_of(request);
    return std::accumulate(pieces.begin(), pieces.end(), 0ULL,
                           [](std::uint64_t sum, const ibv_sge& piece) { return sum + piece.length; });
}

}  // namespace

EfaQueues::EfaQueues(const ProtectionDomain& domain, const anyverbs::QueuePair& pair, const QueuePairOptions& options)
    : options_(options), operations_(node_of<QueuePairNode>(pair).operations) {
    const auto [sends, receives] = efa_work_rings(pair.raw());
    if (sends.entry_size != entry_length)
        fail("triggered::QueuePair", EINVAL, "inline_size is {}, and may be at most {} on EFA", options.inline_size,
             most_inlined);
    const std::size_t count = sends.num_entries;
    entries_block = device_pages(sends.buffer, count * entry_length, !domain.device().info().software);
    values_block = allocate_block(count * sizeof(std::uint64_t), triggered::Placement::host);
    values_region_ = MemoryRegion(domain, {values_block->start, values_block->size});
    ring = {.units = reinterpret_cast<Unit*>(sends.buffer),
            .doorbell = reinterpret_cast<std::uint64_t*>(sends.doorbell),
            .blocks = sends.num_entries,
            .depth = std::min(options.send_depth, ring::deepest_unordered),
            .queue_pair = pair.number(),
            .most_unrung = std::max(sends.max_batch, 1U),
            .format = ring::Format::srd,
            .values_key = values_region_.slice().key,
            .values = reinterpret_cast<std::uint64_t*>(values_block->start),
            .values_address = values_region_.slice().address};
    requests_.resize(count);
    receives_ = receives;
    receive_ids_.resize(options.receive_depth);
    free_receives_.reserve(options.receive_depth);
    rewind();
}

void EfaQueues::rewind() noexcept {
    oldest_ = fired = prepared = produced = receive_entries_ = 0;
    free_receives_.resize(receive_ids_.size());
    std::iota(free_receives_.begin(), free_receives_.end(), 0);
}

Objection EfaQueues::objection_to(const Work& work) const noexcept {
    const ibv_send_wr& request = work.raw();
    const auto& extra = Inside::extra(work);
    const bool sends = is_send(request.opcode);
    const std::uint64_t needed = is_write(request.opcode)             ? IBV_QP_EX_WITH_RDMA_WRITE
                                 : request.opcode == IBV_WR_RDMA_READ ? IBV_QP_EX_WITH_RDMA_READ
                                                                      : 0;
    if (extra.kind == Inside::Kind::too_long) return remote_too_short;
    if (extra.kind == Inside::Kind::contradictory) return contradictory_work;
    if (extra.kind == Inside::Kind::beyond_cpu) return inlined_beyond_cpu;
    if (!sends && (operations_ & needed) == 0)
        return {EINVAL, "EFA has sends, and on SRD the reads and writes that the card offers"};
    if (extra.peer == nullptr)
        return {EDESTADDRREQ, "UD and SRD work needs a destination. Give it an open AddressHandle with to()"};
    if ((request.send_flags & ~IBV_SEND_INLINE) != IBV_SEND_SIGNALED)
        return {EINVAL, "on EFA all work is signalled, and none is fenced or solicited"};
    if ((request.send_flags & IBV_SEND_INLINE) != 0) {
        const bool fits = sends && length_of(request) <= std::min(options_.inline_size, most_inlined);
        return fits ? Objection{} : Objection{EINVAL, "on EFA only a send can be inlined, of up to inline_size bytes"};
    }
    const bool fits = pieces_of(request).size() <= (sends ? std::min(options_.send_pieces, 2U) : 1);
    return fits ? Objection{} : Objection{EINVAL, "a send has up to send_pieces pieces, and a read or a write one"};
}

void EfaQueues::write(const Work& work, std::uint32_t index) {
    const ibv_send_wr& request = work.raw();
    const auto& extra = Inside::extra(work);
    AddressHandle peer;
    Inside::set(peer, extra.peer, nullptr);
    Request& kept = at(index) = {{}, request.wr_id, State::pending};
    format::address(kept.entry.data(), efa::handle_number(peer), static_cast<std::uint16_t>(extra.number),
                    static_cast<std::uint32_t>(extra.key));

    const auto length = static_cast<std::uint32_t>(length_of(request));
    std::uint32_t form = format::op_send;
    std::uint32_t count = 0;
    if (!is_send(request.opcode)) {
        form = is_write(request.opcode) ? format::op_write : format::op_read;
        const ibv_sge piece = length != 0 ? *request.sg_list : ibv_sge{ring.values_address, 0, ring.values_key};
        kept.entry[2] = format::remote(request.wr.rdma.remote_addr, length, request.wr.rdma.rkey);
        kept.entry[3] = format::pointer(piece.addr, length, piece.lkey);
        count = 1;
    } else if ((request.send_flags & IBV_SEND_INLINE) != 0 || length == 0) {
        form |= format::is_inline;
        for (const ibv_sge& piece : pieces_of(request)) {
            std::copy_n(reinterpret_cast<const std::byte*>(piece.addr), piece.length,
                        reinterpret_cast<std::byte*>(&kept.entry[2]) + count);
            count += piece.length;
        }
    } else {
        for (const ibv_sge& piece : pieces_of(request))
            kept.entry[2 + count++] = format::pointer(piece.addr, piece.length, piece.lkey);
    }
    const bool has_immediate = request.opcode == IBV_WR_SEND_WITH_IMM || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    kept.entry[0] = format::head(kept.entry[0], index, has_immediate ? form | format::with_immediate : form, count,
                                 has_immediate ? be32toh(request.imm_data) : 0);
}

std::uint32_t EfaQueues::prepare(const char* call, std::span<const Work> chain) {
    if (chain.empty() || chain.size() > ring.most_unrung)
        fail(call, EINVAL, "a chain has {} requests, and on this card needs 1 to {}. Send several", chain.size(),
             ring.most_unrung);
    if (prepared - oldest_ + chain.size() > ring.depth)
        fail(call, ENOMEM, "the send queue is full, with a send_depth of {}. Poll or retire sends()", ring.depth);
    std::uint32_t end = prepared;
    for (const Work& work : chain) {
        if (const Objection objection = objection_to(work); objection.error != 0)
            fail(call, objection.error, "request {} of the chain: {}", end - prepared, objection.cause);
        write(work, end++);
    }
    return std::exchange(prepared, end);
}

void EfaQueues::withdraw(std::uint32_t begin, std::uint32_t end) noexcept {
    for (; begin != end; ++begin) at(begin).state = State::withdrawn;
}

void EfaQueues::trim() noexcept {
    while (prepared != fired && at(prepared - 1).state == State::withdrawn) --prepared;
}

std::optional<std::uint64_t> EfaQueues::find_unfired(std::uint32_t from, std::uint32_t begin) const noexcept {
    while (from != begin && at(from).state == State::withdrawn) ++from;
    return from != begin ? std::optional(at(from).id) : std::nullopt;
}

std::array<triggered::Operation, EfaQueues::stores_per_entry> EfaQueues::stores_of(
    std::uint32_t index, std::uint32_t entries) const noexcept {
    auto words = std::bit_cast<std::array<std::uint64_t, stores_per_entry>>(at(index).entry);
    words[0] |= format::phase(entries, ring.blocks);
    auto* place =
        reinterpret_cast<std::uint64_t*>(ring.units) + std::size_t{entries & (ring.blocks - 1)} * words.size();
    std::array<triggered::Operation, stores_per_entry> stores{};
    for (std::size_t i = 0; i < words.size(); ++i)
        stores[i] = {place + i, words[i], triggered::Operation::Kind::write_64};
    return stores;
}

void EfaQueues::mark_fired(std::uint32_t end) noexcept {
    for (; fired != end; ++fired) produced += at(fired).state == State::withdrawn ? 0 : 1;
    forget_finished();
}

void EfaQueues::forget_finished() noexcept {
    while (oldest_ != fired && at(oldest_).state != State::pending) ++oldest_;
}

void EfaQueues::receive(const Pieces& into, std::uint64_t id) noexcept {
    constexpr std::uint64_t first = 1ULL << 62;
    constexpr std::uint64_t last = 1ULL << 63;
    const std::uint16_t place = free_receives_.back();
    free_receives_.pop_back();
    receive_ids_[place] = id;
    const Slice nothing{ring.values_address, 0, ring.values_key};  // It takes no receive without a piece.
    const std::span<const Slice> pieces = into.slices().empty() ? std::span(&nothing, 1) : into.slices();
    for (const Slice& piece : pieces) {
        const std::uint64_t length = std::min<std::uint32_t>(piece.length, UINT16_MAX);
        const std::uint64_t marks = (&piece == &pieces.front() ? first : 0) | (&piece == &pieces.back() ? last : 0);
        const Unit entry{piece.address, place | length << 16 | std::uint64_t{piece.key & 0xffffff} << 32 | marks};
        std::memcpy(receives_.buffer + std::size_t{receive_entries_++ & (receives_.num_entries - 1)} * sizeof entry,
                    &entry, sizeof entry);
    }
    ring::store_through(receives_.doorbell, receive_entries_ & 0xffff);
}

bool EfaQueues::complete(const std::uint32_t* entry, std::uint32_t entry_size, ibv_wc& completion) noexcept {
    constexpr std::uint32_t of_receive = 4;
    constexpr std::uint32_t with_immediate = 8;
    const auto place = static_cast<std::uint16_t>(entry[0]);
    const std::uint32_t status = entry[0] >> 16 & 0xff;
    const std::uint32_t flags = entry[0] >> 24;
    const std::uint32_t operation = flags >> 4 & 7;
    completion = {
        .status = static_cast<ibv_wc_status>(efa_status_of(status)), .vendor_err = status, .qp_num = entry[1] & 0xffff};
    if ((flags & of_receive) == 0) {
        completion.wr_id = at(place).id;
        completion.opcode = operation == format::op_write  ? IBV_WC_RDMA_WRITE
                            : operation == format::op_read ? IBV_WC_RDMA_READ
                                                           : IBV_WC_SEND;
        at(place).state = State::done;
        forget_finished();
        return false;
    }
    completion.wr_id = receive_ids_[place];
    free_receives_.push_back(place);
    completion.opcode = operation == format::op_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    completion.byte_len = entry[1] >> 16 | (operation == format::op_write && entry_size > 16 ? entry[4] << 16 : 0);
    completion.slid = entry[2] & 0xffff;
    completion.src_qp = entry[2] >> 16;
    if ((flags & with_immediate) != 0) {
        completion.wc_flags = IBV_WC_WITH_IMM;
        completion.imm_data = htobe32(entry[3]);
    }
    return true;
}

}  // namespace anyverbs::detail
