// Where inspection meets the transport. Hooks exist only once --check, --chaos, --fault or --pcap asks for them. All
// workers then share the control lock, which everything here needs, and no work starts before it has been queued.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "nic/protocol/work.hpp"
#include "nic/queues/completion.hpp"
#include "nic/queues/receive_queue.hpp"
#include "nic/transport/link.hpp"
#include "settings/fault_rule.hpp"

namespace anyverbs::nic {

class CqContext;
class QpContext;

class Hooks {
public:
    // Whether transmit() may do more than pass a request on, and whether on_receive() may fail a receive.
    [[nodiscard]] virtual bool sees_each_request() const noexcept = 0;
    [[nodiscard]] virtual bool has_faults() const noexcept = 0;
    // Whether on_verdict() must hear of every send of a run.
    [[nodiscard]] virtual bool sees_each_verdict() const noexcept = 0;

    virtual void progress(PollMode mode) noexcept = 0;
    // The program is about to wait, or to change what its work means: whatever only --check holds back must go.
    virtual void let_go() noexcept = 0;

    // The life of work in a send queue, from `first` on. `position` is where it was posted.
    virtual bool accepts_address(const ibv_ah* address) noexcept = 0;
    virtual void on_posted(QpContext& owner, std::uint32_t first) noexcept = 0;
    // For work that has not started. If it must wait, the sender is kept, and will be made runnable. It may be
    // narrowed.
    virtual bool admits(QpContext& owner, Work& work, std::uint32_t position, Sender& sender, bool alone) noexcept = 0;
    virtual bool reorders(const QpContext& owner, const Work& work) noexcept = 0;
    // In place of route.transmit().
    virtual SendStatus transmit(QpContext& owner, Work& work, std::uint32_t position, Route& route,
                                Transfer& transfer) noexcept = 0;
    virtual void on_verdict(const QpContext& owner, const Work& work, std::uint32_t position, const Cookie& cookie,
                            Verdict verdict, const std::byte* response) noexcept = 0;
    // A frame leaves its port.
    virtual void on_frame(std::span<const std::byte> frame) noexcept = 0;
    // Work that was narrowed has been acknowledged, and becomes the rest.
    virtual void on_part_done(const QpContext& owner, Work& work, std::uint32_t position) noexcept = 0;

    // In place of queue.post(). The first `scratch` bytes of each are for a routing header.
    virtual ibv_recv_wr* post_receives(ReceiveQueue& queue, ibv_recv_wr* chain, std::uint32_t scratch) noexcept = 0;
    // A message has taken a receive. Gives the status that it must end with.
    virtual ibv_wc_status on_receive(const Device& device, const QpContext* target, ReceiveQueue& receives,
                                     std::uint32_t index, const Request& request) noexcept = 0;
    virtual void on_remote_use(const Request& request) noexcept = 0;
    // The receives of that queue have been flushed, and both queues of that queue pair thrown away.
    virtual void on_flushed(const ReceiveQueue& queue) noexcept = 0;
    virtual void on_emptied(QpContext& owner) noexcept = 0;
    // Packets have shown that the two ends of a connection were not set up alike.
    virtual void on_disagreement(std::uint32_t qpn, std::string_view cause) noexcept = 0;

    // How many of the completions that are ready, and that the program has not been told of, it may see.
    virtual std::uint32_t visible(const CqContext& queue, std::uint32_t head, std::uint32_t ready) noexcept = 0;
    virtual void on_polled(const Completion& completion) noexcept = 0;
    // With what the program is about to get, on a device that defines only some fields of an error completion.
    virtual void on_failure_polled(ibv_wc& failure) noexcept = 0;

    // The rule that rejects a connection, or lets it time out.
    virtual const settings::FaultRule* on_connection(std::string_view call, const Device& device) noexcept = 0;
    virtual void on_disconnected() noexcept = 0;

protected:
    ~Hooks() = default;
};

}  // namespace anyverbs::nic
