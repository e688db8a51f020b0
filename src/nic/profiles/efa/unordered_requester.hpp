// The sending half of an EFA queue pair. Each request has its own destination and its own fate: one that waits or fails
// holds up no other, and they complete in any order.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <unordered_map>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/base/zeroed_array.hpp"
#include "nic/profiles/efa/profile.hpp"
#include "nic/profiles/efa/vendor_error.hpp"
#include "nic/queues/send_queue.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::efa {

class UnorderedRequester final : public Requester {
public:
    explicit UnorderedRequester(QpContext& owner);

    [[nodiscard]] bool keeps_order() const noexcept override { return false; }
    void run() noexcept override;
    bool post_addressed_fast(const ibv_send_wr& wr, const Destination& destination) noexcept override;
    void configure() noexcept override;
    [[nodiscard]] bool draining() const noexcept override { return unfinished_ != 0; }
    void for_each_unfinished(const std::function<void(Work&, std::uint32_t)>& action) const override;
    void flush() noexcept override;
    void abandon() noexcept override;

private:
    // Work moves here from the send queue, whose entries are reused in order. It is on no list while in flight.
    struct Entry : ListLink<Entry> {
        std::uint32_t index;
        std::uint32_t offset;
        std::uint32_t waits;  // The times that the receiver was not ready.
        std::uint32_t losses;
        std::uint32_t serial;
        std::uint32_t position;  // In the send queue, when it was posted.
        std::uint64_t due;       // While it is delayed, a time. While it is held back, a serial.
        bool in_use = false;
        Work work;
        std::array<std::byte, caps.max_inline> data;
    };

    // The work that is ready for one process, so that a full route holds up no other.
    struct Backlog final : Sender {
        explicit Backlog(UnorderedRequester& of) noexcept : requester(of) {}
        void run() noexcept override {
            requester.run_backlog(*this);
            requester.flush_wire();
        }
        bool find_memory(const Cookie& cookie, std::uint32_t offset, std::uint32_t length,
                         IoVector& iov) noexcept override;

        UnorderedRequester& requester;
        IntrusiveList<Entry> ready;
    };

    void on_verdict(const Cookie& cookie, Verdict verdict, const std::byte* response) noexcept override;
    // Whether the send queue has work that has not been taken. It fetches some from the rings if not.
    bool has_more() noexcept;
    Entry& take_entry() noexcept;
    [[nodiscard]] Entry& entry_at(std::uint32_t index) const noexcept {
        return reinterpret_cast<Entry*>(entries_.data())[index];
    }
    void admit(Entry& entry) noexcept;
    void make_ready(Entry& entry) noexcept;
    [[gnu::noinline]] bool see_read_land(Entry& entry) noexcept;
    void continue_later(Entry& entry) noexcept;
    void run_backlog(Backlog& backlog) noexcept;
    void flush_wire() const noexcept;
    bool step(Entry& entry, Backlog& backlog, std::uint32_t& budget) noexcept;
    [[nodiscard]] std::uint8_t flags_of(const Work& work) const noexcept;
    void finish(Entry& entry, VendorError status) noexcept;
    bool report(const Work& work, VendorError status, ibv_wc_status as_verbs) noexcept;
    [[gnu::cold, gnu::noinline]] void fail_locally(Entry& entry, ibv_wc_status status) noexcept;
    [[gnu::cold, gnu::noinline]] void fail_remotely(Entry& entry, VendorError status, Verdict verdict = {}) noexcept;
    [[gnu::cold, gnu::noinline]] void fail_as_posted(Entry& entry) noexcept;
    [[gnu::cold, gnu::noinline]] void on_silence(Entry& entry, VendorError status) noexcept;
    [[gnu::cold, gnu::noinline]] void on_loss(Entry& entry) noexcept;
    void retry_after(Entry& entry, std::uint32_t tries) noexcept;
    [[gnu::cold, gnu::noinline]] void on_nak(Entry& entry, Verdict verdict) noexcept;
    void release_held_back(bool all) noexcept;
    void on_timer() noexcept;
    void stop(bool report_flushes) noexcept;

    QpContext& owner_;
    SendQueue& queue_;
    Worker& worker_;
    Request pattern_{};
    std::uint32_t taken_ = 0;  // The position in the send queue up to which work has been moved here.
    std::uint32_t unfinished_ = 0;
    std::uint32_t serial_ = 0;
    QueueMemory entries_;  // Made as they are needed.
    std::uint32_t entries_made_ = 0;
    IntrusiveList<Entry> free_;
    std::unordered_map<std::uint64_t, Backlog> backlogs_;
    IntrusiveList<Entry> delayed_;
    Timer retry_timer_;
    bool told_of_waiting_ = false;

    bool reorders_;
    std::uint64_t random_;
    std::uint32_t quiet_ticks_ = 0;
    IntrusiveList<Entry> held_back_;
    Timer release_timer_;
};

}  // namespace anyverbs::nic::efa
