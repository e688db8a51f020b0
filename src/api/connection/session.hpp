// One end of a connection, with no lock and no waiting: each call does what can be done now.
#pragma once

#include <exception>

#include "api/connection/inbox.hpp"
#include "api/connection/meeting.hpp"
#include "api/connection/outbox.hpp"

namespace anyverbs::detail {

class Session {
public:
    static constexpr std::size_t scratch_words = 64;

    Session(std::unique_ptr<Meeting> meeting, const ConnectionOptions& options);
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    ~Session();

    // Takes completions, and posts what they make room for. Short messages and operations need no system call.
    void poll();
    // The same, with the news of the meeting.
    void poll_events();
    // Clears descriptor(), and polls. Whatever happens next makes it readable.
    void arm();
    [[nodiscard]] int descriptor() const { return rails_.poller().get(); }
    // Call it every tick_interval(). It asks the peer's devices for a sign of life.
    void tick();
    [[nodiscard]] Timeout tick_interval() const;
    // Grows whenever something happens that a caller may be waiting for.
    [[nodiscard]] std::uint64_t changes() const { return changes_; }
    void note_change() { ++changes_; }
    [[nodiscard]] std::uint64_t polls() const { return polls_; }
    [[nodiscard]] bool has_backlog() const { return transfers_.has_backlog(); }

    [[nodiscard]] Meeting& meeting() const { return *meeting_; }
    // These two throw ENOTCONN until the devices are known.
    [[nodiscard]] const ProtectionDomain& domain() const;
    [[nodiscard]] std::vector<std::string> devices() const;
    [[nodiscard]] bool was_established() const { return established_; }
    [[nodiscard]] bool is_open() const { return !ended_ && !heard_goodbye_ && !closing_; }
    [[nodiscard]] bool has_ended() const { return ended_; }
    // Throws why it is not open.
    [[noreturn]] void raise();
    [[nodiscard]] bool has_raised() const { return raised_; }

    // Takes no more work, and tells the peer as soon as it can.
    void say_goodbye();
    [[nodiscard]] bool has_said_goodbye() const;
    // Disconnects, and returns when the devices have finished with all work.
    void end() noexcept;

    // These three are in operations.cpp.
    Ticket start(const Work& work);
    Ticket start(Job::Kind kind, Batch batch);
    // A registered word for the result of an atomic.
    [[nodiscard]] Slice scratch(std::size_t word);
    [[nodiscard]] Ticket started() const { return transfers_.started(Transfers::Lane::program); }
    [[nodiscard]] Ticket succeeded() const { return transfers_.succeeded(Transfers::Lane::program); }
    [[nodiscard]] bool has_finished(Ticket ticket) { return succeeded() >= ticket && !outbox_.holds_back(ticket); }
    [[nodiscard]] bool is_backed_up() { return outbox_.is_backed_up(); }

    [[nodiscard]] bool can_send(std::size_t size) const { return established_ && is_open() && outbox_.has_room(size); }
    void send(Bytes message) { send(message, {started(), true}); }
    [[nodiscard]] Mark mark() const { return {started(), outbox_.accepted(), outbox_.long_accepted()}; }
    [[nodiscard]] bool has_reached(const Mark& mark) const {
        return succeeded() >= mark.operations && outbox_.delivered() >= mark.messages &&
               outbox_.long_delivered() >= mark.long_messages;
    }

    // The next message, if all of it is here. It stays valid until any other call.
    std::optional<Bytes> peek();
    void pop();
    // Moves messages out of the receive queues as far as the budget goes, so that the peer can send more.
    void take_in();

private:
    void open_outbox();
    void meet();
    std::size_t reap();
    void complete(unsigned rail, const Completion& completion);
    void arrive(unsigned rail, const Completion& completion);
    [[gnu::cold]] void note_failure(unsigned rail, const Completion& completion);
    [[gnu::cold]] void note_breach(const char* what);
    [[nodiscard]] bool has_trouble() const;
    [[gnu::cold]] void handle_trouble();
    void shut(unsigned rail) noexcept;
    void probe();

    void advance();
    void send(Bytes message, Outbox::Barrier barrier);
    protocol::Header header(protocol::Kind kind);
    void send_control();

    void check_startable(const char* call, Job::Kind kind, std::span<const Move> moves);
    Ticket start_send(const Slice& message, bool is_fenced, std::uint64_t id);

    Timeout peer_timeout_;
    std::unique_ptr<Meeting> meeting_;  // A rail may be on its id.
    Rails rails_;
    PeerKeys keys_;
    Transfers transfers_{rails_, keys_};
    Buffers buffers_{rails_};
    Inbox inbox_;
    Outbox outbox_;
    MemoryRegion scratch_;
    bool has_atomics_ = false;

    std::uint64_t changes_ = 0;
    std::uint64_t polls_ = 0;
    bool established_ = false;
    bool owes_notice_ = false;
    bool knows_peer_left_ = false;
    bool closing_ = false;
    std::uint8_t goodbyes_posted_ = 0;  // A bit for each rail.
    bool goodbye_arrived_ = false;
    std::optional<std::uint32_t> heard_goodbye_;  // With the count of the peer's messages.
    bool broken_ = false;                         // It must end.
    bool ended_ = false;
    bool lost_messages_ = false;
    bool raised_ = false;
    std::exception_ptr failure_;
    std::string last_loss_;  // Why a rail was last given up, if that is known.
};

}  // namespace anyverbs::detail
