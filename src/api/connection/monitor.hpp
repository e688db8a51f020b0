// Lets any threads, an event loop and the attendant use and wait on one session.
#pragma once

#include <condition_variable>
#include <mutex>

#include "api/connection/attendant.hpp"
#include "api/connection/session.hpp"
#include "api/lingering.hpp"
#include "api/node.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {

class Monitor final : public ParentsNode, public Lingerer, private Attended {
public:
    static constexpr const char* name = "Connection";

    // The session, locked. When it ends, whoever sleeps is told of what has changed.
    class Turn {
    public:
        explicit Turn(Monitor& monitor) : monitor_(monitor), lock_(monitor.mutex) {}
        Turn(const Turn&) = delete;
        Turn& operator=(const Turn&) = delete;
        ~Turn() { monitor_.announce(); }

        Session* operator->() const { return &monitor_.session_; }

        // False when the time is up; throws once the connection has ended. A wait that depends on the peer's receiving
        // must be `hungry`, or two of them would wait for each other.
        template <class Done>
        bool wait(Timeout timeout, bool hungry, const Done& done) {
            if (done()) return true;
            monitor_.session_.poll();
            if (done()) return true;
            Clock::time_point last_news = Clock::now();
            const Deadline deadline(timeout, last_news);
            std::uint64_t known = monitor_.session_.changes();
            for (Clock::time_point now = last_news;; now = Clock::now()) {
                monitor_.look(now, hungry);
                if (done()) return true;
                if (monitor_.session_.has_ended()) monitor_.session_.raise();
                if (deadline.passed(now)) return false;
                if (std::exchange(known, monitor_.session_.changes()) != monitor_.session_.changes())
                    last_news = Clock::now();
                monitor_.pause(lock_, now - last_news >= spin_time, deadline);
            }
        }

        bool flush(const Mark& mark, Timeout timeout) {
            return wait(timeout, true, [&] { return monitor_.session_.has_reached(mark); });
        }

    private:
        Monitor& monitor_;
        std::unique_lock<Mutex> lock_;
    };

    Monitor(std::unique_ptr<Meeting> meeting, const ConnectionOptions& options);
    ~Monitor() override;

    // The flush before closing: whether all arrived. Only the first call waits.
    bool linger() noexcept;
    bool has_settled(Timeout waited) noexcept override;
    void disconnect();
    std::uint64_t atomic(Work (*make)(const Slice&, const RemoteBuffer&, std::uint64_t, std::uint64_t),
                         const RemoteBuffer& word, std::uint64_t first, std::uint64_t second, Timeout timeout);
    bool arm();
    int descriptor();

    Mutex mutex;

private:
    Wish attend(Clock::time_point now) noexcept override;
    void tick_if_due(Clock::time_point now);
    void look(Clock::time_point now, bool hungry);
    void pause(std::unique_lock<Mutex>& lock, bool may_sleep, const Deadline& deadline);
    void announce() noexcept;
    void watch();
    void report_loss() noexcept;

    Timeout linger_;
    bool knows_of_loss_;               // The program has accepted that messages may be lost, or has been told.
    std::optional<Mark> exit_mark_;    // While the exit waits for it.
    std::uint32_t exit_refusals_ = 0;  // How many times in a row the exit has found the lock taken.
    Descriptor alarm_;                 // Wakes the sleeping thread.
    Session session_;
    Clock::time_point last_events_;
    Clock::time_point last_look_;
    Clock::time_point next_tick_;
    std::uint64_t polls_at_visit_ = 0;

    // One thread sleeps on the descriptors, and any others until it wakes.
    std::optional<std::uint64_t> asleep_at_;  // The session's changes() that it knows of.
    std::condition_variable_any woken_;

    // The event loop has an alarm of its own, which no thread clears.
    Descriptor loop_;
    Descriptor loop_alarm_;
    bool loop_alarm_rings_ = false;
    bool loop_asleep_ = false;
    std::uint64_t loop_knows_ = 0;

    // The operation that last used each scratch word, or `rest` until its caller has the result.
    std::array<Ticket, Session::scratch_words> scratch_{};

    std::optional<Attendance> attendance_;  // Last, so that it ends first.
};

}  // namespace anyverbs::detail
