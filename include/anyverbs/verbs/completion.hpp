// Completions, and the ways to wait for them.
#pragma once

#include <endian.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <cstdint>
#include <optional>

#include "anyverbs/base/error.hpp"
#include "anyverbs/base/types.hpp"
#include "anyverbs/verbs/device.hpp"

namespace anyverbs {

// The values are those of ibv_wc_opcode.
enum class Opcode {
    send = IBV_WC_SEND,
    write = IBV_WC_RDMA_WRITE,
    read = IBV_WC_RDMA_READ,
    compare_swap = IBV_WC_COMP_SWAP,
    fetch_add = IBV_WC_FETCH_ADD,
    bind = IBV_WC_BIND_MW,
    invalidate = IBV_WC_LOCAL_INV,
    segmented_send = IBV_WC_TSO,
    receive = IBV_WC_RECV,
    receive_write = IBV_WC_RECV_RDMA_WITH_IMM,  // A peer's write with an immediate.
    layout = IBV_WC_DRIVER1,                    // Of an mlx5::IndirectKey.
};

std::string to_string(Opcode opcode);

// Of a failed completion only id(), status() and queue_pair() mean anything. It has the layout of ibv_wc.
class Completion {
public:
    [[nodiscard]] std::uint64_t id() const noexcept { return raw_.wr_id; }
    [[nodiscard]] bool ok() const noexcept { return raw_.status == IBV_WC_SUCCESS; }
    [[nodiscard]] Status status() const noexcept { return static_cast<Status>(raw_.status); }
    [[nodiscard]] Opcode opcode() const noexcept { return static_cast<Opcode>(raw_.opcode); }
    // The bytes received or read. On UD this counts the 40 of the header.
    [[nodiscard]] std::uint32_t length() const noexcept { return raw_.byte_len; }
    [[nodiscard]] std::optional<std::uint32_t> immediate() const noexcept {
        // ConnectX gives the sender the flag too, without the value.
        if ((raw_.wc_flags & IBV_WC_WITH_IMM) == 0 || (raw_.opcode & IBV_WC_RECV) == 0) return std::nullopt;
        return be32toh(raw_.imm_data);
    }
    [[nodiscard]] std::optional<std::uint32_t> invalidated_key() const noexcept {
        if ((raw_.wc_flags & IBV_WC_WITH_INV) == 0) return std::nullopt;
        return raw_.invalidated_rkey;
    }
    // The numbers of the local queue pair, and of a datagram's sender.
    [[nodiscard]] std::uint32_t queue_pair() const noexcept { return raw_.qp_num; }
    [[nodiscard]] std::uint32_t source() const noexcept { return raw_.src_qp; }

    // Of a raw packet: whether it is IPv4 with TCP or UDP, and the device has found both checksums right.
    [[nodiscard]] bool checksums_ok() const noexcept { return (raw_.wc_flags & IBV_WC_IP_CSUM_OK) != 0; }
    // These two need CompletionQueueOptions::frames: the tag of its flow, and the VLAN tag that has been stripped. A
    // card gives zero if there was none.
    [[nodiscard]] std::optional<std::uint32_t> tag() const noexcept {
        return (raw_.wc_flags & of_frame) != 0 ? std::optional(raw_.imm_data) : std::nullopt;
    }
    [[nodiscard]] std::optional<std::uint16_t> vlan() const noexcept {
        return (raw_.wc_flags & of_frame) != 0 ? std::optional(raw_.pkey_index) : std::nullopt;
    }
    // Where the frame begins in a multi-packet receive.
    [[nodiscard]] std::uint32_t offset() const noexcept { return (raw_.wc_flags & of_frame) != 0 ? raw_.src_qp : 0; }
    // False while its multi-packet receive will take more frames. The last completion may have no frame, and length 0.
    [[nodiscard]] bool is_last() const noexcept { return !ok() || (raw_.wc_flags & receive_goes_on) == 0; }

    [[nodiscard]] const ibv_wc& raw() const noexcept { return raw_; }

    // Throws EIO, with the status, the id and the cause, if the work failed.
    Completion check() const {
        if (!ok()) [[unlikely]]
            raise();
        return *this;
    }

private:
    friend detail::Inside;
    // Flags of our own.
    static constexpr unsigned of_frame = 1U << 30;
    static constexpr unsigned receive_goes_on = 1U << 31;

    [[noreturn]] void raise() const;

    ibv_wc raw_;
};

// One descriptor for many completion queues.
class CompletionChannel : public Owner<ibv_comp_channel> {
public:
    CompletionChannel() = default;
    explicit CompletionChannel(const Device& device);

    // The raw() of an armed queue that has had a completion, to compare with. The event has been acknowledged.
    const ibv_cq* next_event(Timeout timeout = forever);
    // Null if there is none.
    const ibv_cq* try_next_event(Timeout timeout = no_wait);
    // Readable while an event waits.
    [[nodiscard]] int descriptor() const;
};

struct CompletionQueueOptions {
    std::uint32_t depth = 256;
    // By default the queue has a channel of its own. With a shared one, its waits cannot sleep: wait on the channel.
    const CompletionChannel* channel = nullptr;
    int vector = 0;
    const ProtectionDomain* parent_domain = nullptr;
    bool frames = false;  // It is only for raw packets, and tells more of each: see Completion::tag().
};

// Where the device reports work that has ended, whether it succeeded or failed.
class CompletionQueue : public Owner<ibv_cq> {
public:
    CompletionQueue() = default;
    explicit CompletionQueue(const Device& device, const CompletionQueueOptions& options = {});

    // Takes the completions that are there. Returns how many, or a negative number if the queue is closed or broken.
    [[nodiscard]] int poll(std::span<Completion> into) noexcept {
        if (raw() == nullptr || has_frames_) [[unlikely]]
            return raw() == nullptr ? -EBADF : poll_frames(into);
        return ibv_poll_cq(raw(), static_cast<int>(into.size()), reinterpret_cast<ibv_wc*>(into.data()));
    }

    // These poll for 50 microseconds and then sleep. A failed completion is returned like any other.
    Completion next(Timeout timeout = forever);
    std::optional<Completion> try_next(Timeout timeout = no_wait);
    // Waits for the first, and takes as many as fit. Returns 0 when the time is up.
    std::size_t try_next(std::span<Completion> into, Timeout timeout = no_wait);

    // For event loops: arm(), poll again, and only if that finds nothing sleep until descriptor() is readable.
    // arm() also clears the descriptor, if the channel is the queue's own.
    void arm(bool solicited_only = false);
    [[nodiscard]] int descriptor() const;

    [[nodiscard]] std::uint32_t depth() const;
    void resize(std::uint32_t depth);

private:
    int poll_frames(std::span<Completion> into) noexcept;

    bool has_frames_ = false;
};

}  // namespace anyverbs
