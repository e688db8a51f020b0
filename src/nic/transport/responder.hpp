// The receiving half of a queue pair. A link makes one for each segment that arrives, and calls admit(); if that
// accepts, it moves the bytes to or from memory() and calls commit(). It may admit the same segment again instead.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "nic/memory/io_vector.hpp"
#include "nic/protocol/request.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic {

class CqContext;
class QpContext;
class ReceiveQueue;
class SrqContext;

class Responder {
public:
    // A link that knows its senders apart may keep, in `held`, the receive that an unfinished message has taken.
    Responder(Worker& worker, const Request& request, std::uint32_t* held = nullptr) noexcept
        : worker_(worker), request_(request), held_(held) {}

    // Whether the worker's own lock is not enough: the request changes a key, or its target is another's.
    static bool needs_all_workers(const Worker& worker, const Request& request) noexcept;
    // Records what a proxy has done.
    static void replay(Worker& worker, const ProxyEntry& entry) noexcept;

    // All three steps, for a segment whose bytes are at hand. What a request fetches replaces them.
    static Verdict serve(Worker& worker, const Request& request, std::byte* bytes) noexcept;
    Verdict serve(std::byte* bytes) noexcept;

    // The same for a whole reliable send that lands in one piece, of which only the fields before `total` are read.
    // Anything unusual or wrong is declined, with nothing done, and left to serve().
    static bool serve_fast(Worker& worker, const Request& head, const std::byte* bytes) noexcept;
    static bool serve_addressed_fast(Worker& worker, const Request& head, std::uint64_t access_key,
                                     const std::byte* bytes) noexcept;

    // As admit(), for a segment of which is_plain_copy() is true. It changes nothing, and the caller advances the
    // record and counts.
    struct Admitted {
        const QpContext* target;  // Null if it declines.
        std::byte* memory;
    };
    static Admitted admit_copy_fast(const Worker& worker, const Request& request) noexcept;
    // For a read that is asked for again: the domain of its key, if the target still takes it. Changes nothing.
    static std::optional<std::uint32_t> domain_of_repeat(const Core& core, const ResponderRecord& record,
                                                         const Request& read) noexcept;
    // For what a link has found wrong itself, in a packet or while it answers a read. It is the end of a connection.
    [[gnu::cold]] static void fail_connection(const Core& core, std::uint32_t qpn, Syndrome syndrome) noexcept;

    Verdict admit() noexcept;
    [[nodiscard]] const IoVector& memory() const noexcept { return memory_; }
    [[nodiscard]] std::uint32_t pdn() const noexcept { return pdn_; }
    Verdict commit() noexcept;
    // The last two steps of serve().
    Verdict copy_and_commit(std::byte* bytes) noexcept;
    // In place of commit(), if copying faulted.
    [[gnu::cold, gnu::noinline]] Verdict memory_gone() noexcept;

private:
    static void serve_group(Worker& worker, const Request& request, std::byte* bytes) noexcept;
    Verdict find_target() noexcept;
    Verdict find_xrc_target() noexcept;
    Verdict find_receive_of_initiator() noexcept;
    Verdict admit_receive() noexcept;
    [[gnu::noinline]] Verdict find_no_receive() noexcept;
    [[nodiscard]] bool move(std::byte* bytes) const noexcept;
    [[gnu::noinline]] Verdict copy_through_gpu(std::byte* bytes) noexcept;
    bool hold_in_completion(const std::byte* bytes) noexcept;
    [[nodiscard]] bool is_unsolicited() const noexcept;
    Verdict complete_receive() noexcept;
    std::uint32_t release_receive() noexcept;
    [[nodiscard]] settings::PortCounts& port_counts() const noexcept {
        return worker_.counters.ports[position_of(port_of(request_.destination))];
    }
    [[nodiscard]] std::uint32_t qpn() const noexcept { return qpn_of(request_.destination); }

    [[gnu::cold, gnu::noinline]] Verdict reject(RequestFault fault) noexcept;
    [[gnu::cold, gnu::noinline]] Verdict reject_key(KeyFault fault) noexcept;
    [[gnu::cold, gnu::noinline]] Verdict reject(Verdict verdict) noexcept;
    [[gnu::cold, gnu::noinline]] Verdict fail_receive(ibv_wc_status status, Verdict verdict) noexcept;

    Worker& worker_;
    const Request& request_;
    QpContext* target_ = nullptr;  // Null for XRC.
    ResponderRecord* record_ = nullptr;
    std::shared_ptr<ResponderRecord> foreign_;  // Keeps the record of an XRC target in another process mapped.
    SrqContext* shared_queue_ = nullptr;
    ReceiveQueue* receives_ = nullptr;
    CqContext* completions_ = nullptr;
    std::uint32_t* held_;
    std::uint32_t pdn_ = 0;
    bool held_by_initiator_ = false;
    bool payload_held_ = false;
    bool by_proxy_ = false;               // A proxy has checked the request, and moved its bytes.
    std::uint32_t claimed_ = no_receive;  // By that proxy.
    std::optional<WithoutProxy> alone_;
    IoVector memory_;
};

}  // namespace anyverbs::nic
