// One end of a connection, with no lock and no waiting: each call does what can be done now.
// session.cpp has its life and its send queue, and messages.cpp its messages.
#pragma once

#include <deque>
#include <exception>

#include "anyverbs/connection.hpp"
#include "api/connection/protocol.hpp"

namespace anyverbs::detail {

class Session {
public:
    static constexpr std::size_t scratch_words = 64;

    // The active side starts from an id that is resolving an address, and the passive side from a request.
    Session(cm::Id id, const ConnectionOptions& options, bool passive);
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    ~Session() { id_.close(); }  // First, so that the device has let go of the buffers.

    static bool is_greeting(const std::vector<std::byte>& private_data);

    // Takes completions, and posts what they make room for. It makes no system call.
    void poll();
    // Takes the connection manager's events.
    void poll_events();
    // Asks for the next completion to make completion_descriptor() readable.
    void arm();
    // Grows whenever something happens that a caller may be waiting for.
    [[nodiscard]] std::uint64_t changes() const { return changes_; }
    void note_change() { ++changes_; }

    [[nodiscard]] const cm::Id& id() const { return id_; }
    // -1 until there is a queue pair.
    [[nodiscard]] int completion_descriptor() const { return completions_ ? completions_.descriptor() : -1; }
    [[nodiscard]] bool is_passive() const { return passive_; }
    [[nodiscard]] bool was_established() const { return established_; }
    [[nodiscard]] bool is_open() const { return !ended_ && !heard_goodbye_ && !closing_; }
    [[nodiscard]] bool has_ended() const { return ended_; }
    // Throws why it is not open.
    [[noreturn]] void raise();
    [[nodiscard]] bool has_raised() const { return raised_; }

    // Takes no more work, and tells the peer as soon as it can.
    void say_goodbye();
    [[nodiscard]] bool has_said_goodbye() const { return goodbye_arrived_; }
    // Disconnects, and returns when the device has finished with all work.
    void end() noexcept;

    Ticket start(const Work& work);
    [[nodiscard]] Ticket started() const { return started_; }
    [[nodiscard]] Ticket succeeded() const { return succeeded_; }
    // Registered words for the results of atomics.
    [[nodiscard]] Slice scratch(std::size_t word) const { return memory_.slice(8 * word, 8); }

    [[nodiscard]] bool can_send(std::size_t size) const;
    void send(Bytes message);
    [[nodiscard]] Mark mark() const { return {started_, sent_, long_sent_}; }
    [[nodiscard]] bool has_reached(const Mark& mark) const {
        return succeeded_ >= mark.operations && delivered_ >= mark.messages &&
               long_sent_ - outgoing_.size() >= mark.long_messages;
    }

    // The next message, if all of it is here. It stays valid until any other call.
    std::optional<Bytes> peek();
    void pop();
    // Moves messages out of the receive queue as far as the budget goes, so that the peer can send more.
    void take_in() { take_in(arrived_); }

private:
    enum class Step : std::uint8_t { address, route, connection, done };
    // The top byte of a request's id. The rest is a slot, or for a fetch whether it is the last of its message.
    enum class Purpose : std::uint8_t { receive, message, notice, goodbye, operation, fetch };

    // A message that is still in its receive slot.
    struct Arrival {
        std::uint32_t slot;
        std::uint32_t size;
        bool is_long;
    };
    struct GiveBack {
        std::pmr::memory_resource* source;
        std::size_t size;
        void operator()(std::byte* memory) const { source->deallocate(memory, size); }
    };
    struct Buffer {
        Buffer(std::pmr::memory_resource* source, std::size_t size)
            : memory(static_cast<std::byte*>(source->allocate(size)), {source, size}) {}
        [[nodiscard]] MutableBytes bytes() const { return {memory.get(), memory.get_deleter().size}; }

        std::unique_ptr<std::byte, GiveBack> memory;
        std::uint64_t fetch = 0;  // It is whole once this many long messages have been read.
    };

    static constexpr std::uint32_t send_depth = 128;
    static constexpr std::uint32_t work_depth = send_depth - protocol::most_notices;

    static std::uint64_t tag(Purpose purpose, std::uint64_t value = 0) {
        return static_cast<std::uint64_t>(purpose) << 56U | value;
    }
    [[nodiscard]] Slice send_slot(std::size_t index) const {
        return memory_.slice((1 + index) * protocol::slot_size, protocol::slot_size);
    }
    [[nodiscard]] Slice receive_slot(std::size_t index) const { return send_slot(protocol::window + index); }
    [[nodiscard]] Bytes bytes_of(const Arrival& arrival) const {
        return {reinterpret_cast<const void*>(receive_slot(arrival.slot).address), arrival.size};
    }

    void create_queues();
    void advance();
    std::size_t reap();
    void complete(const Completion& completion);
    void note_failure(const Completion& completion);
    void note_breach(const char* what);
    void note_refusal();
    void post(const Work& work);
    void enqueue(const Work& work);
    void post_waiting_work();

    void arrive(const Completion& completion);
    void post_receive(std::uint32_t slot);
    std::uint32_t header(protocol::Kind kind);
    void send_notice();
    void release_oldest();
    void take_oldest();
    void take_in(std::uint64_t until);
    MemoryPool& pool();

    ConnectionOptions options_;
    bool passive_;
    cm::Id id_;
    CompletionQueue completions_;
    QueuePair* pair_ = nullptr;  // The id's.
    MemoryRegion memory_;        // A slot of scratch words, then those for sends, then those for receives.
    MemoryPool pool_;            // For long messages.
    std::uint32_t longest_operation_ = 0;
    std::uint32_t inline_size_ = 0;
    bool has_atomics_ = false;

    Step step_ = Step::address;
    std::uint64_t changes_ = 0;
    bool established_ = false;
    bool closing_ = false;
    bool goodbye_posted_ = false;
    bool goodbye_arrived_ = false;
    bool heard_goodbye_ = false;
    bool broken_ = false;  // It must end.
    bool ended_ = false;
    bool lost_messages_ = false;
    bool raised_ = false;
    std::exception_ptr failure_;

    std::uint32_t in_flight_ = 0;
    std::deque<Work> waiting_;  // For room in the send queue.
    Ticket started_ = 0;
    Ticket succeeded_ = 0;

    std::uint32_t credits_ = protocol::window;
    std::uint64_t sent_ = 0;
    std::uint64_t delivered_ = 0;
    std::uint64_t long_sent_ = 0;
    std::deque<Buffer> outgoing_;  // Long messages that the peer has yet to read.
    std::size_t outgoing_bytes_ = 0;

    std::array<Arrival, protocol::window> arrivals_{};  // A ring, from `released_` to `arrived_`.
    std::uint64_t arrived_ = 0;
    std::uint64_t released_ = 0;
    std::uint64_t last_long_ = 0;  // `arrived_` just after the latest long message.
    std::deque<Buffer> taken_;     // Older than all arrivals.
    std::size_t taken_bytes_ = 0;
    std::uint64_t fetches_started_ = 0;
    std::uint64_t fetches_done_ = 0;
    protocol::Header owed_;
};

}  // namespace anyverbs::detail
