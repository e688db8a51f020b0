// From the program's Work and Batch to the jobs of a session. What is refused here starts nothing, and ends nothing.
#include "api/beyond_cpu.hpp"
#include "api/connection/session.hpp"

namespace anyverbs::detail {

using Kind = Job::Kind;

namespace {

constexpr auto program = Transfers::Lane::program;

std::optional<Kind> kind_of(ibv_wr_opcode opcode) {
    switch (opcode) {
        case IBV_WR_RDMA_WRITE: return Kind::write;
        case IBV_WR_RDMA_READ: return Kind::read;
        case IBV_WR_ATOMIC_FETCH_AND_ADD: return Kind::fetch_add;
        case IBV_WR_ATOMIC_CMP_AND_SWP: return Kind::compare_swap;
        case IBV_WR_SEND: return Kind::placeholder;
        default: return std::nullopt;
    }
}

}  // namespace

void Session::check_startable(const char* call, Kind kind, std::span<const Move> moves) {
    if (!is_open()) raise();
    const std::string& device = node_of<DomainNode>(domain()).device->info.name;
    if (kind == Kind::write && !rails_.can_write())
        fail(call, EOPNOTSUPP, "{} has no RDMA write. Let the peer read", device);
    if ((kind == Kind::fetch_add || kind == Kind::compare_swap) && !has_atomics_)
        fail(call, EOPNOTSUPP, "{} has no atomics", device);
    for (std::size_t i = 0; rails_.spanned() != nullptr && i != moves.size(); ++i) {
        if ((i != 0 && moves[i].local_key == moves[i - 1].local_key) || rails_.local_keys(moves[i].local_key)) continue;
        fail(call, EINVAL,
             "the memory of piece {} is not in an open region of this connection's rails. Register it in the "
             "connection's domain",
             moves[i].piece);
    }
}

Ticket Session::start(const Work& work) {
    constexpr const char* call = "Connection::start";
    const ibv_send_wr& request = work.raw();
    const std::optional<Kind> kind = kind_of(request.opcode);
    const Inside::Kind form = Inside::extra(work).kind;
    if (form == Inside::Kind::too_long) {
        fail(call, EMSGSIZE, "the remote buffer is shorter than the local one, or an atomic has less than 8 bytes");
    }
    if (!kind || form != Inside::Kind::ordinary || request.num_sge > 1 || (request.send_flags & IBV_SEND_INLINE) != 0) {
        fail(call, EINVAL, "it takes a write, read, atomic or send of one slice, not inlined and with no immediate");
    }
    const ibv_sge local = request.num_sge == 1 ? *request.sg_list : ibv_sge{};
    const bool is_fenced = (request.send_flags & IBV_SEND_FENCE) != 0;
    if (kind == Kind::placeholder) return start_send({local.addr, local.length, local.lkey}, is_fenced, request.wr_id);

    const auto& atomic = request.wr.atomic;
    const bool is_atomic = kind != Kind::write && kind != Kind::read;
    Job job{.kind = *kind,
            .is_fenced = is_fenced,
            .only = {local.addr, request.wr.rdma.remote_addr, local.length, local.lkey,
                     is_atomic ? atomic.rkey : request.wr.rdma.rkey, 0},
            .operands = {atomic.compare_add, atomic.swap},
            .id = request.wr_id};
    check_startable(call, job.kind, job.moves());
    if (is_atomic && atomic.remote_addr % 8 != 0) {
        fail(call, EINVAL, "the remote word is at {:#x}, but must be aligned to 8 bytes", atomic.remote_addr);
    }
    const Ticket ticket = transfers_.add(program, std::move(job));
    advance();
    if (has_backlog()) poll();
    return ticket;
}

// A short message is quicker to copy than to offer.
Ticket Session::start_send(const Slice& message, bool is_fenced, std::uint64_t id) {
    const bool is_copied = message.length == 0 || (message.length <= protocol::longest_body && !is_fenced &&
                                                   !BeyondCpu::has_any({&message, 1}));
    const Move whole{.local_key = message.key};
    check_startable("Connection::start", is_copied ? Kind::placeholder : Kind::write,
                    {&whole, message.length != 0 ? 1U : 0U});
    const Ticket ticket = transfers_.add(program, {.id = id, .unfinished = is_copied ? 0U : 1U});
    if (is_copied) {
        outbox_.add({reinterpret_cast<const void*>(message.address), message.length}, {ticket - 1, true}, ticket);
    } else {
        outbox_.offer(message, ticket);
    }
    poll();
    return ticket;
}

Ticket Session::start(Kind kind, Batch batch) {
    const char* call = kind == Kind::write ? "Connection::start_write" : "Connection::start_read";
    Inside::BatchContents& contents = Inside::contents(batch);
    if (const auto& objection = kind == Kind::write ? contents.against_writing : contents.against_reading)
        throw Error(call, objection->code().value(), objection->cause());
    check_startable(call, kind, contents.moves);
    const std::optional<std::vector<std::byte>> notification = std::exchange(contents.notification, std::nullopt);
    // The notification comes first, since it may find no memory. It waits for a ticket that nothing else can take.
    if (notification) outbox_.add(*notification, {started() + 1, kind == Kind::write}, started() + 1);
    const Ticket ticket =
        transfers_.add(program, {.kind = kind, .batch = std::move(contents), .id = Inside::id(batch)});
    while (notification && outbox_.copy_more(*notification)) {
    }
    poll();
    return ticket;
}

Slice Session::scratch(std::size_t word) {
    static_assert(8 * scratch_words <= protocol::slot_size);
    if (!scratch_) scratch_ = make_slots(domain(), 1);
    return scratch_.slice(8 * word, 8);
}

}  // namespace anyverbs::detail
