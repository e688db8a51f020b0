// A correct program meets some refusals and errors too, and recovers: it probes the device, tries ports until one is
// free, or fills a queue. Only what it does next tells those from a failure, so their explanations are held until then.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "nic/base/libc_hooks.hpp"

namespace anyverbs::nic {

struct Setback {
    // What would show that the program has got past it. If that does not come soon, it is explained.
    enum class Recovery : std::uint8_t {
        none,        // It can go on without.
        retry,       // The same call succeeds, or the program makes an object.
        survey,      // The same, or it frees a protection domain, as it does when it has learnt what a device can do.
        connection,  // One is made.
        post,        // The queue pair takes more work,
        request,     // ends a request well,
        receive,     // or gets a message.
    };

    Recovery recovery = Recovery::none;
    std::uint32_t qpn = 0;
    std::uint64_t count = 0;     // Of the queue pair's posts, requests or receives so far.
    const char* call = nullptr;  // If it is the refusal of a control call.
};

// While it lives, what this thread explains is held.
class Routine {
public:
    explicit Routine(const Setback& setback = {}) noexcept;
    Routine(const Routine&) = delete;
    Routine& operator=(const Routine&) = delete;
    ~Routine();

    // False if this thread has no Routine.
    static bool hold(std::string_view line) noexcept;

private:
    Setback setback_;
    const Routine* outer_;
};

enum class Fate : std::uint8_t {
    keep,
    excuse,  // It is shown only if the process fails.
    drop,
};

bool holds_any() noexcept;
void revise_held(const std::function<Fate(const Setback&)>& judge) noexcept;
// Once a second. Prints what the program seems to be stuck at.
void print_overdue() noexcept;
// The process is failing. It takes no lock, since a signal handler may call it.
void print_held() noexcept;
// A LibcHook for tgkill, by which abort() ends a process, and so do most crash handlers.
std::optional<long> on_raise(const SystemCall& call) noexcept;

}  // namespace anyverbs::nic
