// A send queue to which the threads of a kernel post requests of their own.
#pragma once

#include <cstdint>

#include "anyverbs/kernel/list.hpp"
#include "anyverbs/kernel/rings.hpp"

namespace anyverbs::triggered {

// Registered memory, here or at the peer: the address and key of a Slice or a RemoteBuffer.
struct Place {
    std::uint64_t address;
    std::uint32_t key;

    [[nodiscard]] ANYVERBS_ANYWHERE Place operator+(std::uint64_t bytes) const { return {address + bytes, key}; }
};

// A destination on DC or SRD, from Stream::hand_over().
struct KernelPeer {
    anyverbs::detail::ring::Unit units[3];
    bool is_set;
};

// The send queue of an RC, DC or SRD queue pair, for any number of threads at once. Except on SRD, requests take effect
// in the order of their tickets. A post waits while the queue is full, and returns `no_ticket` if that takes too long:
// no later request will then run. For 2 GiB or more it returns `too_long`. It returns `refused` on DC or SRD without
// to(), and for an atomic on SRD. The queue goes on without those two.
class KernelQueue {
public:
    using Ticket = std::uint64_t;
    static constexpr Ticket no_ticket = UINT64_MAX;
    static constexpr Ticket too_long = UINT64_MAX - 1;
    static constexpr Ticket refused = UINT64_MAX - 2;

    std::uint64_t timeout_ns = default_timeout_ns;

    KernelQueue() = default;
    KernelQueue(const anyverbs::detail::ring::SendRing& sends, const anyverbs::detail::ring::Entries& entries,
                anyverbs::detail::ring::Counters* counters)
        : sends_(sends), entries_(entries), counters_(counters) {}

    // The same queue, with that destination for its requests. RC has only its own peer.
    [[nodiscard]] ANYVERBS_ANYWHERE KernelQueue to(const KernelPeer& peer) const {
        KernelQueue addressed = *this;
        addressed.peer_ = peer;
        return addressed;
    }

    ANYVERBS_ANYWHERE Ticket write(Place from, Place to, std::uint32_t length) const {
        return post({anyverbs::detail::ring::op_write, length, from, to});
    }
    // It consumes a receive.
    ANYVERBS_ANYWHERE Ticket write(Place from, Place to, std::uint32_t length, std::uint32_t immediate) const {
        return post({anyverbs::detail::ring::op_write_immediate, length, from, to, immediate});
    }
    // Eight bytes that need no local memory.
    ANYVERBS_ANYWHERE Ticket write_value(std::uint64_t value, Place to) const {
        return post({anyverbs::detail::ring::op_write, 8, {}, to, 0, value, 0, true});
    }
    ANYVERBS_ANYWHERE Ticket read(Place into, Place from, std::uint32_t length) const {
        return fetch({anyverbs::detail::ring::op_read, length, into, from});
    }
    ANYVERBS_ANYWHERE Ticket send(Place from, std::uint32_t length) const {
        return post({anyverbs::detail::ring::op_send, length, from});
    }
    ANYVERBS_ANYWHERE Ticket send(Place from, std::uint32_t length, std::uint32_t immediate) const {
        return post({anyverbs::detail::ring::op_send_immediate, length, from, {}, immediate});
    }
    ANYVERBS_ANYWHERE Ticket fetch_add(Place old, Place word, std::uint64_t addend) const {
        return fetch({anyverbs::detail::ring::op_fetch_add, 8, old, word, 0, addend});
    }
    ANYVERBS_ANYWHERE Ticket compare_swap(Place old, Place word, std::uint64_t expected, std::uint64_t desired) const {
        return fetch({anyverbs::detail::ring::op_compare_swap, 8, old, word, 0, desired, expected});
    }

    // Takes the completions that are there. Returns how many requests have completed: all with a lower ticket.
    ANYVERBS_ANYWHERE Ticket poll() const {
        using namespace anyverbs::detail::ring;
        if (load(&counters_->polling) == 0 && try_lock(&counters_->polling)) {
            sends_.format == Format::srd ? take_unordered() : take_completions();
            store(&counters_->polling, 0U);
        }
        return load(&counters_->completed);
    }
    // For that request and all before it. Once one has failed, so does the wait for any after it.
    [[nodiscard]] ANYVERBS_ANYWHERE Outcome wait(Ticket ticket) const {
        using namespace anyverbs::detail::ring;
        if (ticket == too_long || ticket == refused) return Outcome::failed;
        if (ticket == no_ticket || !await(timeout_ns, [&] { return poll() > ticket; })) return Outcome::timed_out;
        return load(&counters_->first_failed) - 1 <= ticket ? Outcome::failed : Outcome::done;
    }
    // Of the first request that failed, or 0. triggered::status_of() translates it.
    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t syndrome() const {
        return anyverbs::detail::ring::load(&counters_->syndrome);
    }

private:
    struct Request {
        std::uint32_t opcode;  // ConnectX's.
        std::uint32_t length;
        Place local;
        Place far{};
        std::uint32_t immediate = 0;
        std::uint64_t value = 0;  // To write, to add or to swap in.
        std::uint64_t compare = 0;
        bool is_value = false;

        [[nodiscard]] ANYVERBS_ANYWHERE bool is_send() const {
            return opcode == anyverbs::detail::ring::op_send || opcode == anyverbs::detail::ring::op_send_immediate;
        }
        [[nodiscard]] ANYVERBS_ANYWHERE bool is_atomic() const {
            return opcode == anyverbs::detail::ring::op_fetch_add || opcode == anyverbs::detail::ring::op_compare_swap;
        }
    };

    // When the NIC has read from the GPU, what it wrote there before is visible. So the ticket is that of such a read.
    ANYVERBS_ANYWHERE Ticket fetch(const Request& request) const {
        const Ticket ticket = post(request);
        if (!sends_.reads_back || request.length == 0 || ticket >= refused) return ticket;
        return post({anyverbs::detail::ring::op_dump, 1, request.local});
    }

    // Every request takes as many blocks as any other and makes one completion, so its ticket gives its place in the
    // rings.
    ANYVERBS_ANYWHERE Ticket post(const Request& request) const {
        using namespace anyverbs::detail::ring;
        const bool is_srd = sends_.format == Format::srd;
        if (request.length >= inline_data) return too_long;  // The top bit would make the NIC send the WQE's own bytes.
        if ((sends_.format != Format::rc && !peer_.is_set) || (is_srd && request.is_atomic())) return refused;
        const Ticket ticket = take_ticket(&counters_->reserved);
        if (!has_room(ticket) && !hold_on(ticket, [&] { return ticket - poll() < sends_.depth; })) return no_ticket;

        const auto count = static_cast<std::uint32_t>(ticket);
        const std::uint32_t blocks = sends_.format == Format::dc ? 2 : 1;
        const std::uint32_t index = count * blocks;
        Unit* block = sends_.units + std::uint64_t{index & (sends_.blocks - 1)} * 4;
        const std::uint32_t units = is_srd ? 0 : put_segments(request, index, block);

        // In turn, so that the record never passes an unwritten request and never goes back.
        if (!hold_on(ticket, [&] { return (load(&counters_->written) & ~must_ring) == ticket; })) return no_ticket;
        Unit head{};
        if (is_srd) {
            put_entry(request, index, block);
        } else {
            head = control(index, request.opcode, sends_.queue_pair, units, signalled | fence_for(request.opcode),
                           request.immediate);
            block[0] = head;
        }
        // A successor that has room will soon ring for both, unless it has run out of time.
        if (count % sends_.most_unrung != 0 && load(&counters_->reserved) != ticket + 1 && has_room(ticket + 1) &&
            replace(&counters_->written, ticket, ticket + 1)) {
            return ticket;
        }
        if (is_srd) {
            store_through(reinterpret_cast<std::uint32_t*>(sends_.doorbell), (index + 1) & 0xffff);
        } else {
            store(sends_.record, big((index + blocks) & 0xffff));
            fence();
            store_through(sends_.doorbell + std::uint64_t{count & 1} * sends_.other_half, head.first);
        }
        if (!replace(&counters_->written, ticket, ticket + 1)) store(&counters_->written, (ticket + 1) | must_ring);
        return ticket;
    }

    // All of a WQE but its control segment. Gives its length in units.
    ANYVERBS_ANYWHERE std::uint32_t put_segments(const Request& request, std::uint32_t index,
                                                 anyverbs::detail::ring::Unit* block) const {
        using namespace anyverbs::detail::ring;
        const bool is_dc = sends_.format == Format::dc;
        std::uint32_t units = 1;
        if (request.opcode == op_dump) {
            if (is_dc) block[4] = control(index + 1, op_nop, sends_.queue_pair, 1, 0, 0);
        } else {
            for (std::uint32_t i = 0; is_dc && i < 3; ++i) block[units++] = peer_.units[i];
            if (!request.is_send()) block[units++] = remote(request.far.address, request.far.key);
            if (request.is_atomic()) block[units++] = operands(request.value, request.compare);
        }
        if (request.is_value) {
            block[units++] = {request.value << 32 | big(inline_data | 8U), request.value >> 32};
        } else if (request.length != 0) {  // A pointer of length 0 would mean 2 GiB.
            block[units++] = pointer(request.local.address, request.length, request.local.key);
        } else if (is_dc && request.is_send()) {  // No bytes, so that it reaches its second block.
            block[units++] = {big(inline_data), 0};
        }
        return units;
    }

    // The caller has the turn, since EFA holds only a batch of entries that have not been rung.
    ANYVERBS_ANYWHERE void put_entry(const Request& request, std::uint32_t index,
                                     anyverbs::detail::ring::Unit* block) const {
        using namespace anyverbs::detail::ring;
        namespace format = anyverbs::detail::ring::efa;
        const std::uint32_t slot = index & (sends_.blocks - 1);
        if (request.is_value) sends_.values[slot] = request.value;
        // It wants a good key even for no bytes.
        const Place local = request.is_value || request.length == 0
                                ? Place{sends_.values_address + 8 * std::uint64_t{slot}, sends_.values_key}
                                : request.local;
        const Unit buffer = format::pointer(local.address, request.length, local.key);
        const bool is_empty_send = request.is_send() && request.length == 0;
        std::uint32_t form = request.is_send()           ? format::op_send
                             : request.opcode == op_read ? format::op_read
                                                         : format::op_write;
        if (request.opcode == op_send_immediate || request.opcode == op_write_immediate) form |= format::with_immediate;
        if (is_empty_send) form |= format::is_inline;
        Unit head = format::head(peer_.units[0], index, form, is_empty_send ? 0 : 1, request.immediate);
        head.first |= format::phase(index, sends_.blocks);
        block[0] = head;
        block[1] = peer_.units[1];
        block[2] = request.is_send() ? buffer : format::remote(request.far.address, request.length, request.far.key);
        block[3] = request.is_send() ? Unit{} : buffer;
        fence();
    }

    // The caller has the turn. Anything but a read may start before an earlier read or atomic has finished.
    [[nodiscard]] ANYVERBS_ANYWHERE std::uint32_t fence_for(std::uint32_t opcode) const {
        using namespace anyverbs::detail::ring;
        const std::uint32_t before = load(&counters_->fetching);
        const std::uint32_t after = opcode >= op_read && opcode <= op_fetch_add ? 1 : 0;
        if (after != before) store(&counters_->fetching, after);
        return before != 0 && opcode != op_read ? fenced : 0;
    }

    // False if the post must give up. After one that has, none can get its turn, so those do not wait for it.
    template <class Ready>
    ANYVERBS_ANYWHERE bool hold_on(Ticket ticket, const Ready& ready) const {
        using namespace anyverbs::detail::ring;
        const auto is_stranded = [&] { return load(&counters_->abandoned) - 1 < ticket; };
        bool is_ready = false;
        const auto is_decided = [&] {
            is_ready = ready();
            return is_ready || is_stranded();
        };
        if (await(timeout_ns, is_decided)) return is_ready;
        // From here on no predecessor leaves the ringing to us. One that already has, has also made us ready.
        for (std::uint64_t seen = 0; (seen & must_ring) == 0; seen = load(&counters_->written)) {
            replace(&counters_->written, seen, seen | must_ring);
        }
        if (!is_decided()) store(&counters_->abandoned, ticket + 1);
        return is_ready;
    }

    [[nodiscard]] ANYVERBS_ANYWHERE bool has_room(Ticket ticket) const {
        return ticket - anyverbs::detail::ring::load(&counters_->completed) < sends_.depth;
    }

    // For these two the caller holds `polling`.
    ANYVERBS_ANYWHERE void take_completions() const {
        using namespace anyverbs::detail::ring;
        const Ticket first = load(&counters_->completed);
        Ticket next = first;
        auto entry = static_cast<std::uint32_t>(entries_.first + first);
        for (; entries_.has(entry); ++next, ++entry) {
            const std::uint32_t* last = entries_.owner_word(entry);
            if (load(last) >> 28 == 0 || load(&counters_->first_failed) != 0) continue;
            store(&counters_->syndrome, load(last - 2) >> 24);
            store(&counters_->first_failed, next + 1);
        }
        if (next == first) return;
        entries_.consume_up_to(entry);
        store(&counters_->completed, next);
    }
    ANYVERBS_ANYWHERE void take_unordered() const {
        using namespace anyverbs::detail::ring;
        const auto word_of = [&](Ticket ticket) { return &counters_->ended[ticket % deepest_unordered / 32]; };
        Ticket next = load(&counters_->completed);
        const std::uint32_t before = load(&counters_->taken);
        std::uint32_t taken = before;
        for (; entries_.has(entries_.first + taken); ++taken) {
            const std::uint32_t head = load(entries_.owner_word(entries_.first + taken));
            const Ticket ticket = next + ((head - next) & 0xffff);
            store(word_of(ticket), load(word_of(ticket)) | 1U << ticket % 32);
            const std::uint32_t status = head >> 16 & 0xff;
            if (status == 0 || load(&counters_->first_failed) - 1 < ticket) continue;
            store(&counters_->syndrome, status | anyverbs::detail::ring::efa::status_mark);
            store(&counters_->first_failed, ticket + 1);
        }
        if (taken == before) return;
        store(&counters_->taken, taken);
        entries_.consume_up_to(entries_.first + taken);
        for (; (load(word_of(next)) >> next % 32 & 1) != 0; ++next)
            store(word_of(next), load(word_of(next)) & ~(1U << next % 32));
        store(&counters_->completed, next);
    }

    anyverbs::detail::ring::SendRing sends_{};
    anyverbs::detail::ring::Entries entries_{};
    anyverbs::detail::ring::Counters* counters_ = nullptr;
    KernelPeer peer_{};
};

}  // namespace anyverbs::triggered
