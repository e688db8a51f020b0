// The NIC's descriptors. They lie among the program's, which knows nothing of them, so each is listed by its number.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <optional>

namespace anyverbs::nic {

class Descriptor {
public:
    // Spans the moment in which a descriptor is open and not listed. The NIC thread needs one wherever it gets a
    // descriptor, since the program cannot know when that is, and may be closing all that it did not open.
    struct Handover {
        Handover() noexcept;
        Handover(const Handover&) = delete;
        Handover& operator=(const Handover&) = delete;
        ~Handover();
    };

    Descriptor() = default;
    // It may take another number: a program that has closed a standard stream can still write to it.
    explicit Descriptor(int fd) noexcept;
    Descriptor(Descriptor&& other) noexcept { hold(other.let_go()); }
    Descriptor& operator=(Descriptor other) noexcept;
    ~Descriptor();

    // Takes the result of a call that makes a descriptor, and refuses if that failed.
    static Descriptor checked(int fd, const char* what);

    // Makes a system call that gives a descriptor, under a Handover. It is empty if that fails.
    template <class... Arguments>
    static Descriptor from_call(long number, Arguments... arguments) noexcept {
        const Handover handover;
        return Descriptor(static_cast<int>(syscall(number, arguments...)));
    }

    [[nodiscard]] int get() const noexcept { return fd_.load(std::memory_order_relaxed); }
    explicit operator bool() const noexcept { return get() >= 0; }

    // These two take no lock, and allocate nothing.
    static bool is_ours(unsigned number) noexcept;
    static std::optional<unsigned> first_of_ours(unsigned first, unsigned last) noexcept;
    // Whose a number is. It waits briefly while another thread has a Handover. It takes no lock either.
    enum class Holder : std::uint8_t { nobody, us, program };
    static Holder holder_of(unsigned number) noexcept;
    // Under the control lock. Whoever has the descriptor `from` gets `to`, which is a duplicate, instead.
    static void renumber(int from, int to) noexcept;

private:
    void hold(int fd) noexcept;
    int let_go() noexcept;

    std::atomic<int> fd_{-1};  // Atomic for renumber(): the NIC thread waits on some without the lock.
};

}  // namespace anyverbs::nic
