// Places Ethernet frames in the receives of a raw packet queue pair or a work queue. Needs the first worker's lock.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "nic/ethernet/headers.hpp"
#include "nic/queues/receive_queue.hpp"

namespace anyverbs::nic {

class CqContext;
class QpContext;

// A frame that a rule has given to a queue pair.
struct Arrival {
    const QpContext& target;
    std::span<const std::byte> frame;
    const ethernet::Headers& headers;
    std::uint32_t tag;
    std::uint32_t hash;
};

// In a multi-packet queue each receive is cut into strides, and each frame takes as many as it needs.
struct Strides {
    std::uint32_t bytes;
    std::uint32_t count;
    std::uint32_t shift;  // Unused bytes before each frame, which align its IP header.
};

class FrameQueue {
public:
    struct Options {
        bool strips_vlan = false;
        bool scatters_fcs = false;
        bool flags_checksums = true;  // With IBV_WC_IP_CSUM_OK.
        std::optional<Strides> strides;
    };

    virtual ~FrameQueue() = default;

    // False if its bytes are still on their way to a GPU. It must then be offered again.
    bool place(const Arrival& arrival) noexcept;
    [[nodiscard]] ReceiveQueue& receives() const noexcept { return receives_; }

    Options options;

protected:
    // `held` is where the owner keeps the receive that has been taken and not completed, so that it can flush that.
    FrameQueue(ReceiveQueue& receives, CqContext& completions, std::uint32_t& held, const Options& chosen) noexcept
        : options(chosen), receives_(receives), completions_(completions), held_(held) {}

    [[nodiscard]] virtual std::uint32_t number() const noexcept = 0;
    [[nodiscard]] virtual bool is_ready() const noexcept = 0;
    // Enters the error state.
    virtual void fail(bool has_overrun) noexcept = 0;

private:
    bool take_receive(const Arrival& arrival, std::uint32_t length) noexcept;
    bool make_room(const Arrival& arrival, std::uint32_t length) noexcept;
    bool copy(const Arrival& arrival, std::span<const std::byte> bytes) noexcept;
    void complete(const Arrival& arrival, std::uint32_t length) noexcept;
    template <class Fill>
    void push(std::uint32_t strides, Fill fill) noexcept;
    [[gnu::cold, gnu::noinline]] void fail_receive(const Arrival& arrival, ibv_wc_status status) noexcept;
    [[nodiscard]] std::uint32_t strides_for(std::uint32_t length) const noexcept;

    ReceiveQueue& receives_;
    CqContext& completions_;
    std::uint32_t& held_;
    std::uint32_t next_stride_ = 0;
};

}  // namespace anyverbs::nic
