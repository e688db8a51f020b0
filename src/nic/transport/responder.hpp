// The receiving half of a queue pair. A link makes one for each segment that arrives, and calls admit(); if that
// accepts, it moves the bytes to or from memory() and calls commit(). It may admit the same segment again instead.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "nic/memory/pieces.hpp"
#include "nic/transport/request.hpp"
#include "nic/transport/responder_record.hpp"

namespace anyverbs::nic {

class CompletionQueue;
class QueuePair;
class ReceiveQueue;
class SharedReceiveQueue;

class Responder {
public:
    // A link that knows its senders apart may keep, in `held`, the receive that an unfinished message has taken.
    explicit Responder(const Request& request, std::uint32_t* held = nullptr) noexcept
        : request_(request), held_(held) {}

    // All three steps, for a segment whose bytes are at hand. What a request fetches replaces them.
    static Verdict serve(const Request& request, std::byte* bytes) noexcept;
    Verdict serve(std::byte* bytes) noexcept;

    // The same for a whole reliable send that lands in one piece, of which only the fields before `total` are read.
    // Anything unusual or wrong is declined, with nothing done, and left to serve().
    static bool serve_at_once(const Request& head, const std::byte* bytes) noexcept;
    static bool serve_addressed_at_once(const Request& head, std::uint64_t access_key, const std::byte* bytes) noexcept;

    // For a read that is asked for again: the domain of its key, if the target still takes it. Changes nothing.
    static std::optional<std::uint32_t> domain_of_repeat(const ResponderRecord& record,
                                                         const Request& request) noexcept;

    Verdict admit() noexcept;
    [[nodiscard]] const Pieces& memory() const noexcept { return memory_; }
    [[nodiscard]] std::uint32_t domain() const noexcept { return domain_; }
    Verdict commit() noexcept;
    // In place of commit(), if copying faulted.
    [[gnu::cold, gnu::noinline]] Verdict memory_gone() noexcept;

private:
    static void serve_group(const Request& request, std::byte* bytes) noexcept;
    Verdict find_target() noexcept;
    Verdict find_xrc_target() noexcept;
    Verdict find_receive_of_initiator() noexcept;
    Verdict admit_receive() noexcept;
    [[gnu::noinline]] Verdict find_no_receive() noexcept;
    [[gnu::noinline]] void check_remote_use() const noexcept;
    bool hold_in_completion(const std::byte* bytes) noexcept;
    [[nodiscard]] bool is_unsolicited() const noexcept;
    [[nodiscard]] bool outlives_errors() const noexcept;
    Verdict complete_receive() noexcept;
    std::uint32_t release_receive() noexcept;
    [[nodiscard]] std::uint32_t qpn() const noexcept { return qpn_of(request_.destination); }

    [[gnu::cold, gnu::noinline]] Verdict object(Objection objection) noexcept;
    [[gnu::cold, gnu::noinline]] Verdict reject(Outcome outcome, std::uint8_t detail = 0) noexcept;
    [[gnu::cold, gnu::noinline]] Verdict fail_receive(ibv_wc_status status, Outcome outcome,
                                                      std::uint8_t detail = 0) noexcept;

    const Request& request_;
    const QueuePair* target_ = nullptr;  // Null for XRC.
    ResponderRecord* record_ = nullptr;
    std::shared_ptr<ResponderRecord> foreign_;  // Keeps the record of an XRC target in another process mapped.
    SharedReceiveQueue* shared_queue_ = nullptr;
    ReceiveQueue* receives_ = nullptr;
    CompletionQueue* completions_ = nullptr;
    std::uint32_t* held_;
    std::uint32_t domain_ = 0;
    bool held_by_initiator_ = false;
    bool payload_held_ = false;
    Pieces memory_;
};

}  // namespace anyverbs::nic
