// Everything that two processes share, and say to each other over their socket. Change `protocol` with any of it.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "nic/links/shm/cancellable.hpp"
#include "nic/protocol/directory.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/request.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

inline constexpr std::uint32_t protocol = 10;

enum class CopyStage : std::uint8_t { none, offered, claimed, done };

// The back half of a copy between the two processes, which the one that drives the copy offers to the other.
struct CopyJob {
    std::atomic<CopyStage> stage;  // A helper that fails puts `none` back.
    bool to_helper;
    std::uint32_t length;
    std::atomic<int> driver_cpu;
    std::uint64_t driver_address;
    std::uint64_t helper_address;
};

// What one end of a channel shows the other.
struct Side {
    // Odd while this end may be touching the other's memory. See Hazard.
    alignas(apart) std::atomic<std::uint64_t> hazard;
    // The other end sets these to a value of `hazard` that it will not wait for, because this end is stopped. The
    // second says that the queue pair has been closed too.
    std::atomic<std::uint64_t> cancelled;
    std::atomic<std::uint64_t> closed;
    // The thread that raised the hazard, and the remote range that it gives to process_vm_*.
    std::atomic<pid_t> copier;
    std::atomic<std::uint32_t> batched;  // Or how many of the channel's `batch` it gives.
    iovec remote;
    // For the responder, in counts of slots. `served` includes each write or read that it has carried out in a round of
    // copies, and `begun` one that it has left to the slow path.
    std::atomic<std::uint32_t> begun;
    Cancellable::Tally served;

    alignas(apart) std::atomic<bool> can_copy;  // This end may call process_vm_* on the other.
    std::atomic<bool> has_directory;
    std::atomic<bool> is_inspected;  // It leaves everything to the slow path.
    alignas(apart) CopyJob job;
};

enum class Carriage : std::uint8_t { in_slot, in_data, by_reference };

// A short request has only its head, and then what its kind needs. Its bytes follow at once, so that a few words lie in
// the first cache line, which is the one that the responder polls.
struct alignas(apart) Slot {
    static constexpr std::size_t size = 2 * cache_line;
    static constexpr std::size_t head_size = offsetof(Request, total);

    // Stored as one, since the responder takes the line back between stores.
    struct Form {
        Carriage carriage : 2;
        bool is_short : 1;
        bool in_stream : 1;  // Several requests were outstanding before it, so more are likely to follow.
        std::uint8_t unused : 4;
    };
    struct WriteTarget {
        std::uint64_t remote_address;
        std::uint32_t key;
    };

    std::atomic<std::uint32_t> turn;  // The count of slots produced, this one included. Stored last.
    Form form;
    std::atomic<bool> recalled;  // It must not be carried out.
    std::uint16_t place;         // Of its bytes: their offset in the slot, or their cache line in the data area.
    Request request;
    struct {
        std::uint64_t address;
        std::array<std::byte, 8> last_bytes;  // Saves a system call for storing the tail last.
    } reference;

    // Where the bytes begin, if they fit.
    static constexpr std::uint32_t place_for(std::optional<ShortForm> form) noexcept {
        if (!form) return offsetof(Slot, reference);
        return offsetof(Slot, request) + head_size +
               (form == ShortForm::write            ? sizeof(WriteTarget)
                : form == ShortForm::addressed_send ? sizeof(Request::access_key)
                                                    : 0);
    }
    static constexpr Carriage carriage_for(std::uint32_t place, std::uint32_t length) noexcept {
        return length <= size - place ? Carriage::in_slot : Carriage::in_data;
    }

    [[nodiscard]] std::byte* at(std::size_t offset) noexcept { return reinterpret_cast<std::byte*>(this) + offset; }
    // What follows the head of a short request: a WriteTarget, or the access key of a DC or SRD send.
    template <class T>
    [[nodiscard]] T after_head() const noexcept {
        T value{};
        std::memcpy(&value, reinterpret_cast<const std::byte*>(&request) + head_size, sizeof value);
        return value;
    }
    template <class T>
    void set_after_head(const T& value) noexcept {
        std::memcpy(reinterpret_cast<std::byte*>(&request) + head_size, &value, sizeof value);
    }

    [[nodiscard]] bool is_recalled() const noexcept { return recalled.load(std::memory_order_relaxed); }
    [[nodiscard]] Request whole_request() const noexcept {
        if (!form.is_short) return request;
        Request whole{};
        std::memcpy(&whole, &request, head_size);
        whole.total = whole.length;
        if (whole.operation == Operation::write) {
            whole.remote_address = after_head<WriteTarget>().remote_address;
            whole.key = after_head<WriteTarget>().key;
        } else if (is_addressed(whole.transport)) {
            whole.access_key = after_head<std::uint64_t>();
        }
        return whole;
    }
    // For a stream whose requests are like this one.
    [[nodiscard]] bool uses_second_line() const noexcept {
        return !form.is_short || (form.carriage == Carriage::in_slot && place + request.length > cache_line);
    }
};
static_assert(sizeof(Slot) == Slot::size);
static_assert(Slot::place_for(ShortForm::words) + 8 * most_few_words == Slot::size);

// Slots are used in a shuffled order. In a straight one, the responder's hardware prefetcher keeps taking the lines
// that the requester is about to write. The first few stay together, so that a channel that is hardly used takes one
// page.
inline constexpr auto slot_order = [] {
    constexpr std::size_t together = 20;
    std::array<std::uint8_t, 256> order{};
    std::uint32_t random = 1;
    for (std::size_t i = 0; i < order.size(); ++i) {
        random = random * 1664525 + 1013904223;
        const std::size_t first = i < together ? 0 : together;
        const std::size_t other = first + (random >> 16) % (i - first + 1);
        order[i] = order[other];
        order[other] = static_cast<std::uint8_t>(i);
    }
    return order;
}();

// DC has no sequence numbers here. So once a request of an initiator is refused, those that were sent behind it are
// dropped.
class InitiatorOrder {
public:
    [[nodiscard]] bool is_broken(QueueAddress initiator) const noexcept { return refused_[place_of(initiator)]; }

    // Serves a request through `serve`, unless it must be dropped. That may decline, by giving nothing.
    template <class Serve>
    auto keep(const Request& request, Serve serve) noexcept -> decltype(serve()) {
        if (request.transport != TransportType::dc) return serve();
        if (request.has(Request::chained) && is_broken(request.source)) return Verdict{Syndrome::dropped};
        const auto result = serve();
        if (const std::optional<Verdict> verdict = result) refused_[place_of(request.source)] = !verdict->is_ack();
        return result;
    }

private:
    static std::size_t place_of(QueueAddress initiator) noexcept {
        return index_of(initiator) * max_nodes_in_process + node_of(initiator) % max_nodes_in_process;
    }

    std::bitset<max_queue_pairs> refused_;
};

// Carries the requests of one worker to one worker of another process, or of its own. Verdicts and fetched data come
// back in place, so a responder never needs room of its own.
struct Channel {
    static constexpr std::uint32_t slot_count = slot_order.size();
    static constexpr std::uint32_t data_size = 2 * 1024 * 1024;
    static constexpr std::uint32_t narrow_size = 256 * 1024;  // The part of the data area that every channel has.

    alignas(apart) std::atomic<std::uint32_t> consumed;

    alignas(apart) std::atomic<bool> dormant;  // The responder no longer polls it, and must be told of each arrival.
    std::atomic<bool> attached;                // The responder looks at its hazard.
    std::atomic<std::uint32_t> lane;  // The responder's worker plus one, or zero until either end has chosen it.
    std::atomic<bool> has_proxy;  // The requester is consuming it, and only it knows what has become of the next slot.
    std::uint32_t first_qpn;      // It is the worker of this queue pair, or the first for zero.

    Side requester;
    Side responder;
    // Written only to refuse, and cleared by the requester: while all is well these lines never move.
    alignas(apart) std::array<Verdict, slot_count> verdicts;
    std::array<Slot, slot_count> slots;
    InitiatorOrder initiators;
    std::array<iovec, most_in_batch> batch;
    alignas(4096) std::array<std::byte, data_size> data;

    Slot& slot(std::uint32_t index) noexcept {
        Slot* found = &slots[slot_order[index % slot_count]];
        asm("" : "+r"(found));  // Or the compiler works its address out again for each field.
        if (found == nullptr) __builtin_unreachable();
        return *found;
    }

    std::byte* payload_of(Slot& slot) noexcept {
        return slot.form.carriage == Carriage::in_data ? &data[slot.place * cache_line] : slot.at(slot.place);
    }

    // How many slots after `consumed` the responder has served in a round of copies. Its count is stale between rounds.
    std::uint32_t served_untold(std::uint32_t produced) noexcept {
        const std::uint32_t first = consumed;
        const std::uint32_t count = responder.served.count - first;
        return count - 1 < produced - first && slot(first).request.is_plain_copy() ? count : 0;
    }

    // Both ends get the same answer, whichever asks first.
    std::uint32_t settle_lane(Directory& of_responder) noexcept {
        std::uint32_t chosen = 0;
        const std::uint32_t wanted = worker_for(of_responder, first_qpn);
        return lane.compare_exchange_strong(chosen, wanted + 1) ? wanted : (chosen - 1) % max_workers;
    }

    static std::uint32_t worker_for(Directory& directory, std::uint32_t qpn) noexcept {
        const NodeRecords* records = directory.records_of(node_of(qpn));
        return records != nullptr ? records->queue_pairs[index_of(qpn)].worker % max_workers : 0;
    }
    // What a worker says that it is delivering, while it serves that channel.
    static std::uint32_t tag(std::uint32_t from_node, std::uint32_t from_worker) noexcept {
        return 1U << 31 | from_node << 8 | from_worker;
    }
};

struct Message {
    enum class Kind : std::uint32_t {
        hello = 1,   // Opens a channel. `number` is the sender's node. With its file, which has the channel.
        welcome,     // Answers the first hello, with the sender's file.
        wake,        // For the workers that have `wants_turn`, or for all if `number` is not zero.
        want_share,  // `number` is a share's serial, as for the next two.
        share,       // With an O_PATH descriptor of the file.
        forget_share,
    };

    std::uint32_t version = protocol;  // First in every version.
    Kind kind{};
    std::uint32_t number = 0;
    std::uint32_t writable = 0;
    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint64_t offset = 0;
    std::uint64_t channel = 0;  // Its offset in the requester's file.
    std::uint64_t worker = 0;   // The requester's.
};
static_assert(std::has_unique_object_representations_v<Message>, "padding would be sent unset");

}  // namespace anyverbs::nic::shm
