// Writing WQEs, and keeping track of them until they complete.
#include <algorithm>
#include <array>
#include <cstring>

#include "api/objection.hpp"
#include "api/triggered/queues.hpp"

namespace anyverbs::detail {
namespace {

using ring::Unit;

constexpr std::uint32_t block_units = 4;
constexpr std::uint32_t most_units = 63;
constexpr std::uint32_t look_ahead = 16 * block_units;
constexpr std::uint64_t longest_window = 1ULL << 31;

constexpr std::uint32_t bit(ibv_wr_opcode opcode) { return 1U << opcode; }
constexpr std::uint32_t sending = bit(IBV_WR_SEND) | bit(IBV_WR_SEND_WITH_IMM);
constexpr std::uint32_t writing = bit(IBV_WR_RDMA_WRITE) | bit(IBV_WR_RDMA_WRITE_WITH_IMM);
constexpr std::uint32_t with_immediate = bit(IBV_WR_SEND_WITH_IMM) | bit(IBV_WR_RDMA_WRITE_WITH_IMM);
constexpr std::uint32_t atomics = bit(IBV_WR_ATOMIC_CMP_AND_SWP) | bit(IBV_WR_ATOMIC_FETCH_AND_ADD);
constexpr std::uint32_t fetching = bit(IBV_WR_RDMA_READ) | atomics;
constexpr std::uint32_t on_keys = bit(IBV_WR_BIND_MW) | bit(IBV_WR_LOCAL_INV);

struct Translation {
    const char* name;
    std::uint8_t wqe;
    ibv_wc_opcode completion;
};
// By ibv_wr_opcode.
constexpr std::array<Translation, IBV_WR_SEND_WITH_INV + 1> translations{{
    {"write", MLX5_OPCODE_RDMA_WRITE, IBV_WC_RDMA_WRITE},
    {"write", MLX5_OPCODE_RDMA_WRITE_IMM, IBV_WC_RDMA_WRITE},
    {"send", MLX5_OPCODE_SEND, IBV_WC_SEND},
    {"send", MLX5_OPCODE_SEND_IMM, IBV_WC_SEND},
    {"read", MLX5_OPCODE_RDMA_READ, IBV_WC_RDMA_READ},
    {"compare_swap", MLX5_OPCODE_ATOMIC_CS, IBV_WC_COMP_SWAP},
    {"fetch_add", MLX5_OPCODE_ATOMIC_FA, IBV_WC_FETCH_ADD},
    {"invalidate", MLX5_OPCODE_UMR, IBV_WC_LOCAL_INV},
    {"bind", MLX5_OPCODE_UMR, IBV_WC_BIND_MW},
    {"send with invalidation", MLX5_OPCODE_SEND_INVAL, IBV_WC_SEND},
}};

// Whoever read the ring on its last lap may still have the line.
void fetch_for_writing(const Unit& unit) {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(unit));
#else
    __builtin_prefetch(&unit, 1);
#endif
}

std::uint32_t immediate_of(const ibv_send_wr& request) {
    if ((bit(request.opcode) & with_immediate) != 0) return be32toh(request.imm_data);
    return request.opcode == IBV_WR_SEND_WITH_INV ? request.invalidate_rkey : 0;
}

// `fence` is what the request before has asked for.
std::uint32_t flags_of(const ibv_send_wr& request, std::uint32_t fence) {
    const unsigned asked = request.send_flags;
    return ((asked & IBV_SEND_FENCE) != 0 ? std::uint32_t{MLX5_WQE_CTRL_FENCE} : fence) |
           ((asked & IBV_SEND_SIGNALED) != 0 ? MLX5_WQE_CTRL_CQ_UPDATE : 0) |
           ((asked & IBV_SEND_SOLICITED) != 0 ? MLX5_WQE_CTRL_SOLICITED : 0);
}

std::uint8_t window_rights(unsigned access) {
    return ((access & IBV_ACCESS_REMOTE_READ) != 0 ? MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ : 0) |
           ((access & IBV_ACCESS_REMOTE_WRITE) != 0 ? MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE : 0) |
           ((access & IBV_ACCESS_REMOTE_ATOMIC) != 0 ? MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC : 0);
}

[[noreturn, gnu::cold]] void refuse_request(const char* call, std::uint32_t index, int number, fmt::string_view cause,
                                            fmt::format_args arguments) {
    fail(call, number, "request {} of the chain: {}", index, fmt::vformat(cause, arguments));
}

}  // namespace

mlx5_wqe_av address_vector(ibv_ah* handle, std::uint32_t number, std::uint64_t key, Transport transport) {
    mlx5dv_ah exported{};
    mlx5dv_obj object{};
    object.ah = {handle, &exported};
    if (const int error = verbs(Library::mlx5).mlx5dv_init_obj(&object, MLX5DV_OBJ_AH))
        refused("mlx5dv_init_obj", error);
    mlx5_wqe_av vector = *exported.av;
    vector.dqp_dct = htobe32(number | MLX5_EXTENDED_UD_AV);
    if (transport == Transport::ud) {
        vector.key.qkey.qkey = htobe32(static_cast<std::uint32_t>(key));
    } else {
        vector.key.dc_key = htobe64(key);
    }
    return vector;
}

// Writes a chain into the free part of the ring. Nothing counts until prepare() takes over its position.
class SendQueue::Writer {
public:
    Writer(SendQueue& queue, const char* call)
        : block(queue.prepared_),
          serial(queue.prepared_serial_),
          next_fence(queue.next_fence_),
          queue_(queue),
          call_(call) {}

    [[gnu::always_inline]] void write(const Work& work) {
        const ibv_send_wr& request = work.raw();
        check(work);
        const std::uint32_t kind = bit(request.opcode);
        unit_ = block * block_units + 1;
        room_ = (queue_.completed_ + queue_.ring.blocks - block) * block_units;
        if (room_ == 0 || serial - queue_.completed_serial_ == queue_.ring.depth) refuse_full();
        --room_;
        if (room_ > look_ahead) fetch_for_writing(unit_at(unit_ + look_ahead));

        std::uint32_t immediate = immediate_of(request);
        if ((kind & on_keys) != 0) [[unlikely]] {
            immediate = request.opcode == IBV_WR_BIND_MW ? request.bind_mw.mw->rkey : request.invalidate_rkey;
            out_of_line<&Writer::put_key_change>(work);
        } else {
            if (queue_.transport_ > Transport::uc) out_of_line<&Writer::put_destination>(work);
            if ((kind & (writing | fetching)) != 0) put_remote(request);
            (request.send_flags & IBV_SEND_INLINE) != 0 ? out_of_line<&Writer::put_inlined>(work)
                                                        : put_pointers(request);
        }

        const std::uint32_t flags = flags_of(request, next_fence);
        // What follows a change of a key must wait for it.
        next_fence = (kind & on_keys) != 0 ? MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE : 0;
        const std::uint32_t units = unit_ - block * block_units;
        if (units > most_units) [[unlikely]]
            refuse(EINVAL, "it takes {} bytes, and a WQE has at most {}", units * sizeof(Unit),
                   most_units * sizeof(Unit));
        const Unit control =
            ring::control(block, translations[request.opcode].wqe, queue_.ring.queue_pair, units, flags, immediate);
        unit_at(block * block_units) = control;
        first_bytes = control.first;
        const std::uint32_t end = block + (units + block_units - 1) / block_units;
        queue_.at(block) = {request.wr_id, end, ++serial, request.opcode, false};
        block = end;
    }

    std::uint32_t block;
    std::uint32_t serial;
    std::uint32_t next_fence;
    std::uint64_t first_bytes = 0;

private:
    // No call takes this object's address, so that it can live in registers.
    template <class... Arguments>
    [[noreturn, gnu::always_inline]] void refuse(int number, fmt::format_string<Arguments...> cause,
                                                 Arguments... arguments) const {
        refuse_request(call_, serial - queue_.prepared_serial_, number, cause, fmt::make_format_args(arguments...));
    }
    [[noreturn, gnu::always_inline]] void refuse(Objection objection) const {
        refuse(objection.error, "{}", objection.cause);
    }
    template <auto put_rare>
    [[gnu::always_inline]] void out_of_line(const Work& work) {
        Writer copy = *this;
        (copy.*put_rare)(work);
        unit_ = copy.unit_;
        room_ = copy.room_;
    }

    [[noreturn, gnu::always_inline]] void refuse_full() const {
        refuse(ENOMEM,
               "the send queue is full, with a send_depth of {}. Poll or retire sends(); only a signalled request's "
               "completion frees slots",
               queue_.ring.depth);
    }

    [[noreturn, gnu::always_inline]] void refuse_kind(Inside::Kind kind) const {
        if (kind == Inside::Kind::too_long) refuse(remote_too_short);
        if (kind == Inside::Kind::contradictory) refuse(contradictory_work);
        if (kind == Inside::Kind::beyond_cpu) refuse(inlined_beyond_cpu);
        refuse(EOPNOTSUPP, "a layout cannot be triggered. Post it to an ordinary queue pair");
    }

    [[gnu::always_inline]] void check(const Work& work) const {
        const ibv_send_wr& request = work.raw();
        const Inside::Kind kind = Inside::extra(work).kind;
        if (kind >= Inside::Kind::too_long) refuse_kind(kind);
        if ((queue_.opcodes_ & bit(request.opcode)) == 0) [[unlikely]]
            refuse(EINVAL, "{} has no {} here", to_string(queue_.transport_), translations[request.opcode].name);
        const bool is_addressed = queue_.transport_ == Transport::ud || queue_.transport_ == Transport::dc_initiator;
        if (kind != Inside::Kind::ordinary && !is_addressed) [[unlikely]]
            refuse(needless_destination);
    }

    Unit& unit_at(std::uint32_t unit) const { return queue_.ring.units[unit & (queue_.ring.blocks * block_units - 1)]; }

    [[gnu::always_inline]] void put(Unit unit) {
        if (room_-- == 0) refuse_full();
        unit_at(unit_++) = unit;
    }
    void put_bytes(const void* bytes, std::size_t size) {
        for (std::size_t done = 0; done < size; done += sizeof(Unit)) {
            Unit unit{};
            std::memcpy(&unit, static_cast<const std::byte*>(bytes) + done, std::min(sizeof unit, size - done));
            put(unit);
        }
    }

    [[gnu::noinline]] void put_destination(const Work& work) {
        if (queue_.transport_ == Transport::xrc_initiator) {
            return put({ring::two(work.raw().qp_type.xrc.remote_srqn, 0), 0});
        }
        const auto& extra = Inside::extra(work);
        if (extra.peer == nullptr) {
            refuse(EDESTADDRREQ, "UD and DC work needs a destination. Give it an open AddressHandle with to()");
        }
        const mlx5_wqe_av vector = address_vector(extra.peer, extra.number, extra.key, queue_.transport_);
        put_bytes(&vector, sizeof vector);
    }

    [[gnu::always_inline]] void put_remote(const ibv_send_wr& request) {
        if ((bit(request.opcode) & atomics) == 0) {
            return put(ring::remote(request.wr.rdma.remote_addr, request.wr.rdma.rkey));
        }
        const auto& atomic = request.wr.atomic;
        put(ring::remote(atomic.remote_addr, atomic.rkey));
        put(request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? ring::operands(atomic.swap, atomic.compare_add)
                                                        : ring::operands(atomic.compare_add, 0));
    }

    [[gnu::always_inline]] void put_pointers(const ibv_send_wr& request) {
        if (static_cast<std::uint32_t>(request.num_sge) > queue_.most_pieces_) [[unlikely]]
            refuse(EINVAL, "it has {} pieces, and send_pieces is {}", request.num_sge, queue_.most_pieces_);
        for (const ibv_sge& piece : std::span(request.sg_list, request.num_sge)) {
            // The top bit would mean inlined bytes, and a length of 0 would mean 2 GiB.
            if (piece.length >= ring::inline_data) [[unlikely]]
                refuse(EMSGSIZE, "a piece has {} bytes, and must be below 2 GiB", piece.length);
            if (piece.length != 0) put(ring::pointer(piece.addr, piece.length, piece.lkey));
        }
    }

    [[gnu::noinline]] void put_inlined(const Work& work) {
        const ibv_send_wr& request = work.raw();
        if ((bit(request.opcode) & fetching) != 0) refuse(EINVAL, "a read or an atomic cannot be inlined");
        const std::span pieces(request.sg_list, request.num_sge);
        std::uint64_t length = 0;
        for (const ibv_sge& piece : pieces) length += piece.length;
        if (length > queue_.most_inlined_) {
            refuse(EINVAL, "it inlines {} bytes, and inline_size is {}", length, queue_.most_inlined_);
        }
        if (length == 0) return;
        std::array<std::byte, most_units * sizeof(Unit)> gathered;
        const std::uint32_t header = htobe32(ring::inline_data | static_cast<std::uint32_t>(length));
        std::byte* end = std::copy_n(reinterpret_cast<const std::byte*>(&header), sizeof header, gathered.data());
        for (const ibv_sge& piece : pieces)
            end = std::copy_n(reinterpret_cast<std::byte*>(piece.addr), piece.length, end);
        put_bytes(gathered.data(), end - gathered.data());
    }

    // A bind of a type 2 window, or an invalidation, is a UMR. Its immediate is the key that it acts on.
    [[gnu::noinline]] void put_key_change(const Work& work) {
        const ibv_send_wr& request = work.raw();
        const bool is_bind = request.opcode == IBV_WR_BIND_MW;
        const ibv_mw_bind_info& range = request.bind_mw.bind_info;
        if (is_bind && range.length > longest_window) {
            refuse(EOPNOTSUPP, "it binds {} bytes, and a window has at most 2 GiB", range.length);
        }
        const bool grants = is_bind && range.length != 0;
        std::uint64_t changed =
            MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE | MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY | MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN;
        mlx5_wqe_umr_ctrl_seg change{};
        change.flags = MLX5_WQE_UMR_CTRL_FLAG_INLINE | MLX5_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET |
                       (grants ? MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE : MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN);
        mlx5_wqe_mkey_context_seg key{};
        const std::uint32_t tag = is_bind ? request.bind_mw.rkey & 0xff : 0;
        key.qpn_mkey = htobe32((grants ? queue_.ring.queue_pair : 0xffffffU) << 8 | tag);
        if (grants) {
            changed |= MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN | MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR |
                       MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE | MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ |
                       MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE | MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC;
            change.klm_octowords = htobe16(block_units);  // The one entry is padded to a block.
            key.access_flags = window_rights(range.mw_access_flags);
            key.start_addr = htobe64(range.addr);
            key.len = htobe64(range.length);
        } else {
            key.free = MLX5_WQE_MKEY_CONTEXT_FREE;
        }
        change.mkey_mask = htobe64(changed);
        put_bytes(&change, sizeof change);
        put_bytes(&key, sizeof key);
        if (grants) {
            put(ring::pointer(range.addr, static_cast<std::uint32_t>(range.length), range.mr->lkey));
            for (std::uint32_t i = 1; i < block_units; ++i) put({});
        }
    }

    SendQueue& queue_;
    const char* call_;
    std::uint32_t unit_ = 0;
    std::uint32_t room_ = 0;  // In units.
};

void SendQueue::open(const ring::SendRing& opened, const QueuePairOptions& options, bool has_atomics) {
    ring = opened;
    requests_.resize(ring.blocks);
    transport_ = options.transport;
    most_pieces_ = options.send_pieces;
    most_inlined_ = std::min<std::uint32_t>(options.inline_size, (most_units - 1) * sizeof(Unit));
    opcodes_ = sending;
    if (transport_ != Transport::ud) opcodes_ |= writing | on_keys;
    if (transport_ != Transport::ud && transport_ != Transport::uc)
        opcodes_ |= bit(IBV_WR_SEND_WITH_INV) | (fetching & ~(has_atomics ? 0 : atomics));
    if (transport_ <= Transport::uc && most_pieces_ != 0) {
        plain_opcodes_ = opcodes_ & (sending | writing | bit(IBV_WR_RDMA_READ));
    }
}

void SendQueue::rewind() noexcept {
    fired = prepared_ = completed_ = prepared_serial_ = completed_serial_ = next_fence_ = 0;
}

inline SendQueue::Chain SendQueue::advance(std::uint32_t end, std::uint64_t first_bytes) noexcept {
    return {std::exchange(prepared_, end), end, htobe32(end & 0xffff),
            ring.doorbell + std::exchange(half_, half_ ^ ring.other_half), first_bytes};
}

// The usual request: one piece, to the peer, in one block for which there is room. Writer would refuse none of these.
inline bool SendQueue::is_plain(const Work& work) const noexcept {
    const ibv_send_wr& request = work.raw();
    return refusal == 0 && Inside::extra(work).kind == Inside::Kind::ordinary &&
           (plain_opcodes_ & bit(request.opcode)) != 0 && (request.send_flags & IBV_SEND_INLINE) == 0 &&
           request.num_sge == 1 && static_cast<std::int32_t>(request.sg_list->length) > 0 &&
           prepared_ - completed_ != ring.blocks && prepared_serial_ - completed_serial_ != ring.depth;
}

[[gnu::always_inline]] inline SendQueue::Chain SendQueue::prepare_plain(const ibv_send_wr& request) noexcept {
    const std::uint32_t block = prepared_;
    const auto start_of = [&](std::uint32_t index) {
        return ring.units + std::size_t{index & (ring.blocks - 1)} * block_units;
    };
    constexpr std::uint32_t ahead = look_ahead / block_units;
    if (block - completed_ + ahead < ring.blocks) fetch_for_writing(*start_of(block + ahead));
    Unit* wqe = start_of(block);
    std::uint32_t units = 1;
    if ((bit(request.opcode) & sending) == 0) {
        wqe[units++] = ring::remote(request.wr.rdma.remote_addr, request.wr.rdma.rkey);
    }
    wqe[units++] = ring::pointer(request.sg_list->addr, request.sg_list->length, request.sg_list->lkey);
    wqe[0] = ring::control(block, translations[request.opcode].wqe, ring.queue_pair, units,
                           flags_of(request, std::exchange(next_fence_, 0)), immediate_of(request));
    at(block) = {request.wr_id, block + 1, ++prepared_serial_, request.opcode, false};
    return advance(block + 1, wqe[0].first);
}

SendQueue::Chain SendQueue::prepare(const char* call, std::span<const Work> chain) {
    return chain.size() == 1 && is_plain(chain[0]) ? prepare_plain(chain[0].raw()) : prepare_any(call, chain);
}

void SendQueue::check_open(const char* call) const {
    if (refusal == 0) return;
    fail(call, refusal, "{}",
         refusal == ENOTCONN ? "the queue pair has no peer. Call connect()"
         : refusal == EBUSY  ? "the send queue has been handed over to kernels"
                             : "the queue pair has no send queue");
}

[[gnu::noinline]] SendQueue::Chain SendQueue::prepare_any(const char* call, std::span<const Work> chain) {
    check_open(call);
    if (chain.empty()) [[unlikely]]
        fail(call, EINVAL, "a chain needs at least one request");
    Writer writer(*this, call);
    for (const Work& work : chain) writer.write(work);

    prepared_serial_ = writer.serial;
    next_fence_ = writer.next_fence;
    return advance(writer.block, writer.first_bytes);
}

// Later chains lie behind it, so it keeps its place and its fence, as silent NOPs.
void SendQueue::withdraw(std::uint32_t begin, std::uint32_t end) noexcept {
    for (std::uint32_t block = begin; block != end; block = at(block).end) {
        at(block).withdrawn = true;
        Unit& control = ring.units[std::size_t{block & (ring.blocks - 1)} * block_units];
        constexpr std::uint32_t fences = MLX5_WQE_CTRL_FENCE | MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE;
        control = {control.first & ~ring::two(0xff, 0), control.second & ring::two(fences, 0)};
    }
}

void SendQueue::trim() noexcept {
    std::uint32_t end = fired;
    for (std::uint32_t block = fired; block != prepared_; block = at(block).end) {
        if (!at(block).withdrawn) end = at(block).end;
    }
    if (end == prepared_) return;
    const Unit& first_dropped = ring.units[std::size_t{end & (ring.blocks - 1)} * block_units];
    next_fence_ = first_dropped.second != 0 ? MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE : 0;
    prepared_serial_ = at(end).serial - 1;
    prepared_ = end;
}

void SendQueue::complete(std::uint16_t block, ibv_wc& completion) noexcept {
    const Request& request = at(block);
    completion.wr_id = request.id;
    completion.opcode = translations[request.opcode].completion;
    if (request.opcode != IBV_WR_RDMA_READ) completion.byte_len = (bit(request.opcode) & atomics) != 0 ? 8 : 0;
    completed_ = request.end;
    completed_serial_ = request.serial;
}

}  // namespace anyverbs::detail
