// The one thread that keeps the connections of a process going while the program makes no call on them.
#pragma once

#include <memory>

#include "api/waiting.hpp"

namespace anyverbs::detail {

class Attendant;

class Attended {
public:
    // When to come again: at that time, and if it `watches`, as soon as the descriptor is readable.
    struct Wish {
        Clock::time_point time;
        bool watches;
    };

    virtual Wish attend(Clock::time_point now) noexcept = 0;

protected:
    ~Attended() = default;
};

// The thread runs while there is one of these. Its end waits for a visit that is under way.
class Attendance {
public:
    Attendance(Attended& client, int descriptor);
    Attendance(const Attendance&) = delete;
    Attendance& operator=(const Attendance&) = delete;
    ~Attendance();

private:
    std::shared_ptr<Attendant> attendant_;
    std::uint64_t number_;
};

}  // namespace anyverbs::detail
