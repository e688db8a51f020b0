// What waits in a completion queue.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "nic/memory/io_vector.hpp"
#include "nic/protocol/device.hpp"

namespace anyverbs::nic {

struct Origin {
    // As on hardware, a work queue gets its slots back only when a completion is polled.
    std::uint32_t* released;
    std::uint16_t slots;

    union {
        std::uint16_t ring_index;      // For ConnectX's format: where the WQE was...
        std::uint16_t address_number;  // For EFA: of the sender, even if the receiver has no handle for it.
    };
    std::uint8_t ring_opcode;  // ...and a sender's opcode, or `of_frame`.
    std::uint8_t held;         // The length of its HeldPayload, if it has one, or `orphaned`.
    bool unsolicited;
    bool solicited;  // Set only for an exported ring, or a queue that is armed.

    static constexpr std::uint8_t of_frame = UINT8_MAX;
    static constexpr std::uint8_t orphaned = UINT8_MAX;  // On EFA: its queue pair has been destroyed.
};

struct Completion {
    ibv_wc wc;
    Origin origin;
    std::uint64_t timestamp_ns;

    [[nodiscard]] bool is_receive() const noexcept { return (wc.opcode & ~1) == IBV_WC_RECV; }
    void release_slots() const noexcept { *origin.released += origin.slots; }
};

// What a card tells of a frame that it has received. It is kept in fields that mean nothing on Ethernet.
struct FrameFacts {
    enum Flag : std::uint8_t {
        ipv4 = 1,
        ipv6 = 2,
        tcp = 4,
        udp = 8,
        network_is_right = 16,  // These two are of its checksums.
        transport_is_right = 32,
        vlan_is_stripped = 64,
        tunnelled = 128,  // The other flags are of its inner headers.
    };

    std::uint32_t tag;
    std::uint32_t hash;
    std::uint16_t vlan;
    std::uint8_t flags;
    std::optional<std::uint16_t> stride;  // Its first, in a multi-packet receive.

    // Zeros for any other completion.
    static FrameFacts in(const Completion& completion) noexcept {
        const ibv_wc& wc = completion.wc;
        if (completion.origin.ring_opcode != Origin::of_frame) return {};
        return {wc.imm_data, wc.src_qp, wc.pkey_index, wc.sl,
                wc.dlid_path_bits != 0 ? std::optional(wc.slid) : std::nullopt};
    }
    void store(ibv_wc& wc, Origin& origin) const noexcept {
        origin.ring_opcode = Origin::of_frame;
        wc.imm_data = tag;
        wc.src_qp = hash;
        wc.pkey_index = vlan;
        wc.sl = flags;
        wc.slid = stride.value_or(0);
        wc.dlid_path_bits = stride ? 1 : 0;
    }
    // One field of ConnectX's CQE is both. The queue's own number moves to vendor_err, which success leaves unused.
    static void show_tag_as_number(ibv_wc& wc, std::uint32_t its_tag) noexcept {
        wc.vendor_err = wc.qp_num;
        wc.qp_num = its_tag;
    }
    static std::uint32_t queue_of(const Completion& shown) noexcept {
        const bool has_moved = shown.origin.ring_opcode == Origin::of_frame && shown.wc.vendor_err != 0;
        return has_moved ? shown.wc.vendor_err : shown.wc.qp_num;
    }
    [[nodiscard]] bool has(Flag flag) const noexcept { return (flags & flag) != 0; }
    [[nodiscard]] bool has_right_ipv4_checksums() const noexcept {
        return has(ipv4) && has(network_is_right) && has(transport_is_right);
    }
};

// ConnectX puts a small payload in the completion, and the buffer gets it only from the call that polls.
class HeldPayload {
public:
    static constexpr std::uint32_t room = 64;

    static bool can_deliver_to(const IoVector& iov) noexcept {
        return iov.size() <= most_io_segments && !iov.is_displaced() &&
               std::all_of(iov.begin(), iov.end(),
                           [](const IoSegment& piece) { return piece.address != nullptr || piece.indirect; });
    }
    void hold(const std::byte* from, std::uint32_t length, std::byte* to) noexcept {
        copy_bytes(bytes_.data(), from, length);
        addresses_[0] = to;
        lengths_[0] = static_cast<std::uint8_t>(length);
    }
    // After hold(): all from `offset` on goes to a second place.
    void divert(std::uint32_t offset, std::byte* to) noexcept {
        addresses_[1] = to;
        lengths_[1] = static_cast<std::uint8_t>(lengths_[0] - offset);
        lengths_[0] = static_cast<std::uint8_t>(offset);
    }
    void hold(const std::byte* from, std::uint32_t length, const IoVector& to) noexcept {
        copy_bytes(bytes_.data(), from, length);
        for (std::uint32_t i = 0; i < to.size(); ++i) {
            addresses_[i] = to.begin()[i].address;
            lengths_[i] = static_cast<std::uint8_t>(to.begin()[i].length);
        }
    }
    // The driver copies to the addresses in the list, whatever their keys make of them.
    void check_against(std::span<const ibv_sge> list, const IoVector& resolved) noexcept {
        const IoSegment* piece = resolved.begin();
        for (const ibv_sge& entry : list) {
            if (entry.length != 0 && piece != resolved.end() && address_of((piece++)->address) != entry.addr)
                addresses_[0] = nullptr;
        }
    }
    [[nodiscard]] bool is_misdirected() const noexcept { return addresses_[0] == nullptr; }
    // False if it is misdirected, or the buffer has gone.
    [[nodiscard]] bool deliver(std::uint32_t length) const noexcept {
        if (rarely(is_misdirected())) return false;
        for (std::uint32_t i = 0, done = 0; done < length; done += lengths_[i++]) {
            if (!try_copy<copy_bytes>(addresses_[i], &bytes_[done], lengths_[i]) &&
                !force_write(address_of(addresses_[i]), &bytes_[done], lengths_[i]))
                return false;
        }
        return true;
    }
    [[nodiscard]] const std::byte* bytes() const noexcept { return bytes_.data(); }

private:
    static constexpr std::uint32_t most_io_segments = 4;

    std::array<std::uint8_t, most_io_segments> lengths_;
    std::array<std::byte*, most_io_segments> addresses_;
    std::array<std::byte, room> bytes_;
};

}  // namespace anyverbs::nic
