#include "api/connection/attendant.hpp"

#include <sys/eventfd.h>

#include <condition_variable>
#include <mutex>
#include <set>
#include <unordered_map>

#include "anyverbs/base/error.hpp"
#include "api/forks.hpp"

namespace anyverbs::detail {

class Attendant : public Origin {
public:
    Attendant() : thread_(start_thread([this] { serve(); })) {}
    Attendant(const Attendant&) = delete;
    Attendant& operator=(const Attendant&) = delete;
    ~Attendant() {
        {
            const std::lock_guard guard(mutex_);
            is_dismissed_ = true;
        }
        eventfd_write(bell_.get(), 1);
        thread_.join();
    }

    static std::shared_ptr<Attendant> obtain();

    std::uint64_t add(Attended& client, int descriptor) {
        const std::lock_guard guard(mutex_);
        const std::uint64_t number = ++last_number_;
        if (!watch(EPOLL_CTL_ADD, descriptor, number, false)) throw Error("epoll_ctl", errno, "");
        entries_.emplace(number, Entry{&client, descriptor, {}, false});
        timetable_.emplace(Clock::time_point{}, number);
        eventfd_write(bell_.get(), 1);
        return number;
    }

    void remove(std::uint64_t number) noexcept {
        std::unique_lock lock(mutex_);
        if (visiting_ == number) before_waiting();
        visit_ended_.wait(lock, [&] { return visiting_ != number; });
        const Entry& entry = entries_.at(number);
        epoll_ctl(poller_.get(), EPOLL_CTL_DEL, entry.descriptor, nullptr);
        timetable_.erase({entry.time, number});
        entries_.erase(number);
    }

private:
    struct Entry {
        Attended* client;
        int descriptor;
        Clock::time_point time;
        bool is_watched;
    };

    [[nodiscard]] bool watch(int operation, int descriptor, std::uint64_t number, bool is_on) const noexcept {
        epoll_event interest{.events = is_on ? EPOLLIN | EPOLLONESHOT : 0, .data = {.u64 = number}};
        return epoll_ctl(poller_.get(), operation, descriptor, &interest) == 0;
    }

    // In whole milliseconds, so that clients share their wake-ups.
    [[nodiscard]] int time_to_sleep() const noexcept {
        constexpr std::chrono::milliseconds longest = std::chrono::hours(1);
        const Clock::time_point now = Clock::now();
        const Clock::time_point next =
            timetable_.empty() ? now + longest : std::clamp(timetable_.begin()->first, now, now + longest);
        return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(next - now).count());
    }

    void serve() noexcept {
        std::array<epoll_event, 64> events;
        for (std::unique_lock lock(mutex_); !is_dismissed_;) {
            const int time = time_to_sleep();
            lock.unlock();
            const int count = epoll_wait(poller_.get(), events.data(), events.size(), time);
            lock.lock();
            for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
                if (eventfd_t rings = 0; event.data.u64 == 0) eventfd_read(bell_.get(), &rings);
                if (const auto entry = entries_.find(event.data.u64); entry != entries_.end()) {
                    entry->second.is_watched = false;
                    visit(lock, entry->first);
                }
            }
            for (const auto now = Clock::now(); !timetable_.empty() && timetable_.begin()->first <= now;)
                visit(lock, timetable_.begin()->second);
        }
    }

    void visit(std::unique_lock<std::mutex>& lock, std::uint64_t number) noexcept {
        Entry& entry = entries_.at(number);
        visiting_ = number;
        lock.unlock();
        const Attended::Wish wish = entry.client->attend(Clock::now());
        lock.lock();
        auto appointment = timetable_.extract({entry.time, number});
        appointment.value().first = entry.time = wish.time;
        timetable_.insert(std::move(appointment));
        if (wish.watches != entry.is_watched && watch(EPOLL_CTL_MOD, entry.descriptor, number, wish.watches))
            entry.is_watched = wish.watches;
        visiting_ = 0;
        visit_ended_.notify_all();
    }

    Descriptor bell_ = make_bell();
    Descriptor poller_ = make_poller({bell_.get()});
    std::mutex mutex_;
    std::condition_variable visit_ended_;
    std::unordered_map<std::uint64_t, Entry> entries_;
    std::set<std::pair<Clock::time_point, std::uint64_t>> timetable_;
    std::uint64_t last_number_ = 0;
    std::uint64_t visiting_ = 0;
    bool is_dismissed_ = false;
    std::thread thread_;
};

// A forked child has no such thread, and leaves the parent's state as it finds it.
std::shared_ptr<Attendant> Attendant::obtain() {
    static constinit Mutex mutex;
    static std::weak_ptr<Attendant>* current = nullptr;  // Must outlast other statics.
    const std::lock_guard guard(mutex);
    if (mutex.mend() || current == nullptr) current = new std::weak_ptr<Attendant>;
    std::shared_ptr<Attendant> attendant = current->lock();
    if (attendant && !attendant->is_inherited()) return attendant;
    attendant.reset(new Attendant, [](const Attendant* last) {
        if (!last->is_inherited()) delete last;
    });
    *current = attendant;
    return attendant;
}

Attendance::Attendance(Attended& client, int descriptor)
    : attendant_(Attendant::obtain()), number_(attendant_->add(client, descriptor)) {}

Attendance::~Attendance() {
    if (!attendant_->is_inherited()) attendant_->remove(number_);
}

}  // namespace anyverbs::detail
