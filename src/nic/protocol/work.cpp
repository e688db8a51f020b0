#include "nic/protocol/work.hpp"

#include <array>
#include <bit>
#include <cstddef>

namespace anyverbs::nic {
namespace {

constexpr std::uint8_t on(TransportType transport) noexcept { return 1U << static_cast<unsigned>(transport); }
constexpr std::uint8_t ordered = on(TransportType::rc) | on(TransportType::xrc) | on(TransportType::dc);
constexpr std::uint8_t with_windows = ordered | on(TransportType::uc);
constexpr std::uint8_t reading = ordered | on(TransportType::srd);
constexpr std::uint8_t writing = reading | on(TransportType::uc);
constexpr std::uint8_t any = writing | on(TransportType::ud);

struct OpcodeFacts {
    Operation operation;
    std::uint8_t flags;
    std::uint8_t transports;
    std::uint32_t builder_flag;
};

constexpr auto opcode_facts = [] {
    std::array<OpcodeFacts, IBV_WR_ATOMIC_WRITE + 1> facts{};
    facts[IBV_WR_SEND] = {Operation::send, 0, any | on(TransportType::raw), IBV_QP_EX_WITH_SEND};
    facts[IBV_WR_TSO] = {Operation::send, 0, on(TransportType::raw), IBV_QP_EX_WITH_TSO};
    facts[IBV_WR_SEND_WITH_IMM] = {Operation::send, Request::with_immediate, any, IBV_QP_EX_WITH_SEND_WITH_IMM};
    facts[IBV_WR_SEND_WITH_INV] = {Operation::send, Request::with_invalidate, ordered, IBV_QP_EX_WITH_SEND_WITH_INV};
    facts[IBV_WR_RDMA_WRITE] = {Operation::write, 0, writing, IBV_QP_EX_WITH_RDMA_WRITE};
    facts[IBV_WR_RDMA_WRITE_WITH_IMM] = {Operation::write, Request::with_immediate, writing,
                                         IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM};
    facts[IBV_WR_RDMA_READ] = {Operation::read, 0, reading, IBV_QP_EX_WITH_RDMA_READ};
    facts[IBV_WR_ATOMIC_CMP_AND_SWP] = {Operation::compare_swap, 0, ordered, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP};
    facts[IBV_WR_ATOMIC_FETCH_AND_ADD] = {Operation::fetch_add, 0, ordered, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD};
    facts[IBV_WR_ATOMIC_WRITE] = {Operation::atomic_write, 0, ordered, IBV_QP_EX_WITH_ATOMIC_WRITE};
    facts[IBV_WR_BIND_MW] = {Operation::bind_window, 0, with_windows, IBV_QP_EX_WITH_BIND_MW};
    facts[IBV_WR_LOCAL_INV] = {Operation::invalidate, 0, with_windows, IBV_QP_EX_WITH_LOCAL_INV};
    return facts;
}();

constexpr unsigned flag_sets = 2 * IBV_SEND_INLINE;

constexpr auto heads = [] {
    static_assert(offsetof(Work, marks) == offsetof(Work, operation) + 7 && offsetof(Request, flags) == 1);
    std::array<std::uint64_t, opcode_facts.size() * flag_sets> words{};
    for (unsigned index = 0; index != words.size(); ++index) {
        std::array<std::uint8_t, 8> head{};
        const auto field = [&head](std::size_t offset) -> std::uint8_t& {
            return head[offset - offsetof(Work, operation)];
        };
        field(offsetof(Work, operation)) = static_cast<std::uint8_t>(opcode_facts[index / flag_sets].operation);
        field(offsetof(Work, flags)) =
            opcode_facts[index / flag_sets].flags | ((index & IBV_SEND_SOLICITED) != 0 ? Request::solicited : 0);
        field(offsetof(Work, num_sge)) = 1;
        field(offsetof(Work, signalled)) = (index & IBV_SEND_SIGNALED) != 0 ? 1 : 0;
        field(offsetof(Work, fenced)) = (index & IBV_SEND_FENCE) != 0 ? 1 : 0;
        field(offsetof(Work, is_inline)) = (index & IBV_SEND_INLINE) != 0 ? 1 : 0;
        words[index] = std::bit_cast<std::uint64_t>(head);
    }
    return words;
}();

}  // namespace

bool carries(TransportType transport, ibv_wr_opcode opcode) noexcept {
    const auto index = static_cast<std::size_t>(opcode);
    return index < opcode_facts.size() && (opcode_facts[index].transports & on(transport)) != 0;
}

Operation operation_of(ibv_wr_opcode opcode) noexcept { return opcode_facts[opcode].operation; }

std::uint8_t request_flags(ibv_wr_opcode opcode, unsigned send_flags) noexcept {
    return std::bit_cast<std::array<std::uint8_t, 8>>(head_of(opcode, send_flags))[offsetof(Request, flags)];
}

std::uint64_t head_of(ibv_wr_opcode opcode, unsigned send_flags) noexcept {
    return heads[opcode * flag_sets + send_flags % flag_sets];
}

std::uint64_t builder_flag(ibv_wr_opcode opcode) noexcept { return opcode_facts[opcode].builder_flag; }

std::uint64_t builder_flags(const Caps& caps, TransportType transport) noexcept {
    std::uint64_t flags = 0;
    for (const OpcodeFacts& facts : opcode_facts) {
        if ((facts.transports & on(transport)) != 0) flags |= facts.builder_flag;
    }
    return flags & caps.send_operations;
}

}  // namespace anyverbs::nic
