// Posted send work: what may be posted, and the form in which it waits for the requester.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>

#include "nic/device.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/memory_objects.hpp"
#include "nic/transport/request.hpp"

namespace anyverbs::nic {

struct Work {
    std::uint64_t wr_id;
    Operation operation;
    std::uint8_t flags;   // Of a Request.
    std::uint8_t status;  // An ibv_wc_status other than success, if it must fail when its turn comes.
    std::uint8_t entry_count;
    bool signalled;
    bool fenced;
    bool is_inline;
    std::uint32_t length;
    std::uint32_t immediate;
    std::uint64_t remote_address;
    std::uint32_t key;
    std::uint32_t remote_queue;  // The queue pair for a datagram; the shared receive queue for XRC.
    union {
        decltype(Request::atomic) atomic;
        Path path;
        WindowBinding binding;
    };

    // The gather list or the inline data follows it in the queue's memory.
    [[nodiscard]] std::byte* data() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
    [[nodiscard]] std::span<ibv_sge> entries() noexcept { return {reinterpret_cast<ibv_sge*>(data()), entry_count}; }
};

// The IBV_QP_EX_WITH_* bit of an opcode that we have, and all those of a transport.
std::uint64_t builder_flag(ibv_wr_opcode opcode) noexcept;
std::uint64_t builder_flags(Transport transport) noexcept;

// The Request flags of a work request whose opcode we have.
std::uint8_t request_flags(const ibv_send_wr& wr) noexcept;

class SendQueue {
public:
    SendQueue(ProtectionDomain* domain, const Profile& profile, Transport transport, const ibv_qp_cap& capacity,
              bool signal_all);

    // Returns 0 or an errno, which it explains.
    int append(const ibv_send_wr& wr, std::uint32_t qpn) noexcept;
    // For what Requester::post_at_once() has accepted: a send, which may have to be sent again, or a finished write.
    void append_sent(const ibv_send_wr& wr, const Request& request) noexcept;
    void append_finished(const ibv_send_wr& wr, std::uint32_t length) noexcept;
    // Takes back what was appended since `posted` was read, before the requester has seen it.
    void truncate(std::uint32_t posted) noexcept { posted_ = posted; }
    void clear() noexcept { released_ = posted_; }

    [[nodiscard]] bool full() const noexcept { return posted_ - released_ == depth_; }
    [[nodiscard]] std::uint32_t posted() const noexcept { return posted_; }
    [[nodiscard]] Work& at(std::uint32_t index) const noexcept {
        return *reinterpret_cast<Work*>(memory_.data() + (index & mask_) * stride_);
    }
    [[nodiscard]] SlotRelease release(std::uint32_t count) noexcept { return {&released_, count}; }
    [[nodiscard]] bool owns(const Completion& completion) const noexcept {
        return completion.slots.released == &released_;
    }

private:
    Work& begin(const ibv_send_wr& wr, Operation operation, std::uint32_t length) noexcept;
    int describe_payload(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept;
    int describe_target(const ibv_send_wr& wr, Work& work, std::uint32_t qpn) const noexcept;
    [[gnu::cold, gnu::noinline, nodiscard]] int refuse_full(std::uint32_t qpn) const noexcept;

    std::uint32_t posted_ = 0;
    std::uint32_t released_ = 0;
    std::uint32_t depth_;
    std::uint32_t mask_;
    std::uint32_t max_entries_;
    std::uint32_t max_inline_;
    std::uint32_t max_message_;
    std::uint32_t domain_;
    std::size_t stride_;
    Transport transport_;
    bool signal_all_;
    QueueMemory memory_;
};

}  // namespace anyverbs::nic
