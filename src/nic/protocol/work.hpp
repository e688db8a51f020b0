// A send request in the form in which it waits for a requester, and the forms in which programs post one.
#pragma once

#include <infiniband/verbs.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/protocol/device.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/request.hpp"

namespace anyverbs::nic {

// What a raw packet send asks of the card. It lies where other work has its immediate data.
struct Offloads {
    std::uint16_t mss;  // Unless it is zero, the payload is cut into frames of so many bytes.
    std::uint16_t header_length : 14;
    std::uint16_t network_checksum : 1;
    std::uint16_t transport_checksum : 1;

    static Offloads in(std::uint32_t immediate) noexcept { return std::bit_cast<Offloads>(immediate); }
    [[nodiscard]] bool is_tso() const noexcept { return mss != 0 && header_length != 0; }
};

struct Work {
    enum Mark : std::uint8_t {
        wqe = 1,        // Its data is a WQE in the vendor's format, whose data segments start `data_unit` units in.
        raw = 2,        // The program gave the library that WQE.
        from_ring = 4,  // The program wrote it to an exported ring, so it holds none of the library's slots.
        scattered = 8,  // What it fetches goes to its completion, and not straight to its entries.
        partial = 16,   // The hooks have narrowed or replaced it, and give the rest once this is done.
        doomed = 32,    // It has a bad lkey for what it fetches, which a card finds only when the answer comes.
        headed = 64,    // Each of its frames begins with the header at `header_place`, which its length leaves out.
    };

    std::uint64_t wr_id;
    Operation operation;
    std::uint8_t flags;   // Of a Request.
    std::uint8_t status;  // An ibv_wc_status other than success, if it must fail when its turn comes.
    union {
        std::uint8_t num_sge;
        std::uint8_t data_unit;
    };
    bool signalled;
    bool fenced;
    bool is_inline;
    std::uint8_t marks;
    std::uint32_t length;
    std::uint32_t immediate;
    std::uint64_t remote_address;
    union {
        std::uint32_t key;
        std::uint32_t header_place;  // In its data.
    };
    std::uint32_t remote_queue;  // The queue pair, if the work is addressed; the shared receive queue for XRC.
    std::uint64_t access_key;
    std::uint16_t stream;
    std::uint16_t ring_index;  // In an exported ring.

    union {
        struct {
            decltype(Request::atomic) atomic;
            Path path;
        };
        WindowBinding binding;
        std::uint32_t front_length;
    };

    [[nodiscard]] QueueAddress destination() const noexcept { return queue_address(path.destination, remote_queue); }
    [[nodiscard]] bool is(Mark mark) const noexcept { return (marks & mark) != 0; }
    // The gather list, the inline data or the WQE follows it in the queue's memory.
    [[nodiscard]] std::byte* data() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
    [[nodiscard]] const std::byte* data() const noexcept { return reinterpret_cast<const std::byte*>(this + 1); }
    // Only a WQE can ask for a masked atomic. That is short, and its masks are kept behind it.
    static constexpr std::uint32_t longest_masked_wqe = 128;
    [[nodiscard]] AtomicMasks& masks() noexcept { return *reinterpret_cast<AtomicMasks*>(data() + longest_masked_wqe); }
    [[nodiscard]] const AtomicMasks& masks() const noexcept { return const_cast<Work*>(this)->masks(); }
    [[nodiscard]] std::span<ibv_sge> sges() noexcept { return {reinterpret_cast<ibv_sge*>(data()), num_sge}; }
};

// A whole send or write, for the fast path.
struct ShortWork {
    std::uint64_t head;  // See head_of().
    std::uint32_t length;
    std::uint32_t immediate;
    std::uint64_t remote_address;  // These two are for a write.
    std::uint32_t key;
};

// The fast path is compiled for each of these, so that what does not concern one falls away.
enum class ShortForm : std::uint8_t {
    words,  // An RC send of a few whole words, which needs no call.
    send,
    addressed_send,
    write,
};

inline constexpr std::uint32_t most_few_words = 12;

constexpr bool is_few_words(std::uint32_t length) noexcept { return std::rotr(length - 8, 3) < most_few_words; }

// Where a UD, SRD or DC request goes.
struct Destination {
    ibv_ah* address;
    std::uint32_t qpn;
    std::uint16_t stream;
    std::uint64_t access_key;  // The qkey, or the DC key.
};

inline Destination destination_of(const ibv_send_wr& wr) noexcept {
    return {wr.wr.ud.ah, wr.wr.ud.remote_qpn, 0, wr.wr.ud.remote_qkey};
}

// What the ibv_wr_* calls build. It can name both a destination and remote memory, which ibv_send_wr cannot.
struct BuiltRequest : ibv_send_wr {
    static constexpr ibv_wr_opcode wqe_opcode = IBV_WR_DRIVER1;  // A WQE in the vendor's format is at sg_list.

    Destination destination;
    std::uint8_t setters_left;  // Of mlx5dv_wr_mkey_configure.
    bool raw;
    std::uint32_t key_entries;  // What the key that it configures was made for.

    [[nodiscard]] const BuiltRequest* following() const noexcept { return static_cast<const BuiltRequest*>(next); }
};

// Facts about the opcodes that we have. carries() is false for any other.
bool carries(TransportType transport, ibv_wr_opcode opcode) noexcept;
Operation operation_of(ibv_wr_opcode opcode) noexcept;
std::uint8_t request_flags(ibv_wr_opcode opcode, unsigned send_flags) noexcept;
// The eight bytes of a Work from `operation` on, if it has one SGE. The first two are those of its Request too.
std::uint64_t head_of(ibv_wr_opcode opcode, unsigned send_flags) noexcept;
// Its IBV_QP_EX_WITH_* bit, and all those of a transport on a kind of device.
std::uint64_t builder_flag(ibv_wr_opcode opcode) noexcept;
std::uint64_t builder_flags(const Caps& caps, TransportType transport) noexcept;

}  // namespace anyverbs::nic
