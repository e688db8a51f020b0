#include "nic/links/roce/steering.hpp"

#include <array>

#include "nic/base/big_endian.hpp"
#include "nic/links/roce/packet.hpp"

namespace anyverbs::nic::roce {
namespace {

constexpr std::uint32_t destination_at = 4;
constexpr std::uint32_t shared_queue_at = base_header;
constexpr std::uint32_t attribute_at = base_header + 8 + 16;
constexpr std::uint32_t first_id_at = base_header + 8 + 24;  // A reply to a datagram request has ours first.
constexpr std::uint32_t second_id_at = first_id_at + 4;

// An XRC request goes to the process with its shared queue. Those opcodes lie around the responses'.
constexpr std::uint32_t first_xrc = 0xa0;
constexpr std::uint32_t first_xrc_response = 0xad;
constexpr std::uint32_t last_xrc_response = 0xb2;
constexpr std::uint32_t last_xrc = 0xbf;

// Jumps count the instructions that they skip. A load past the end returns 0, the common seat.
constexpr std::array<sock_filter, 21> program{{
    /* 0 */ BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 0),
    /* 1 */ BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, first_xrc, 0, 5),
    /* 2 */ BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, last_xrc, 4, 0),
    /* 3 */ BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, last_xrc_response, 1, 0),
    /* 4 */ BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, first_xrc_response, 2, 0),
    /* 5 */ BPF_STMT(BPF_LD | BPF_W | BPF_ABS, shared_queue_at),
    /* 6 */ BPF_STMT(BPF_JMP | BPF_JA, 10),
    /* 7 */ BPF_STMT(BPF_LD | BPF_W | BPF_ABS, destination_at),
    /* 8 */ BPF_STMT(BPF_ALU | BPF_AND | BPF_K, low_24_bits),
    /* 9 */ BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, management_qpn, 0, 7),
    /* 10 */ BPF_STMT(BPF_LD | BPF_H | BPF_ABS, attribute_at),
    /* 11 */ BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, cm_request, 8, 0),
    /* 12 */ BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, cm_datagram_request, 7, 0),
    /* 13 */ BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, cm_datagram_reply, 0, 2),
    /* 14 */ BPF_STMT(BPF_LD | BPF_W | BPF_ABS, first_id_at),
    /* 15 */ BPF_STMT(BPF_JMP | BPF_JA, 1),
    /* 16 */ BPF_STMT(BPF_LD | BPF_W | BPF_ABS, second_id_at),
    /* 17 */ BPF_STMT(BPF_ALU | BPF_DIV | BPF_K, number_at(1)),
    /* 18 */ BPF_STMT(BPF_ALU | BPF_AND | BPF_K, seats - 1),
    /* 19 */ BPF_STMT(BPF_RET | BPF_A, 0),
    /* 20 */ BPF_STMT(BPF_RET | BPF_K, common_seat),
}};

}  // namespace

std::string seat_mailbox(std::uint32_t seat) { return "seat/" + std::to_string(seat); }

std::span<const sock_filter> steering_program() noexcept { return program; }

std::uint32_t seat_for(std::span<const std::byte> packet) noexcept {
    const auto load = [packet](std::size_t offset, std::size_t size) {
        FieldReader fields(packet);
        std::uint32_t value = 0;
        fields.skip(offset);
        fields.number(value, size);
        return value;
    };
    const std::uint32_t opcode = load(0, 1);
    if (opcode >= first_xrc && opcode <= last_xrc && (opcode < first_xrc_response || opcode > last_xrc_response))
        return seat_of(load(shared_queue_at, 4));
    const std::uint32_t destination = load(destination_at, 4) & low_24_bits;
    if (destination != management_qpn) return seat_of(destination);
    const std::uint32_t attribute = load(attribute_at, 2);
    if (attribute == cm_request || attribute == cm_datagram_request) return common_seat;
    return seat_of(load(attribute == cm_datagram_reply ? first_id_at : second_id_at, 4));
}

}  // namespace anyverbs::nic::roce
