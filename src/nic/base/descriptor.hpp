// The NIC's descriptors. They lie among the program's, which knows nothing of them, so each is listed by its number.
#pragma once

#include <atomic>
#include <optional>

namespace anyverbs::nic {

class Descriptor {
public:
    Descriptor() = default;
    // It may take another number: a program that has closed a standard stream can still write to it.
    explicit Descriptor(int fd) noexcept;
    Descriptor(Descriptor&& other) noexcept { hold(other.let_go()); }
    Descriptor& operator=(Descriptor other) noexcept;
    ~Descriptor();

    // Takes the result of a call that makes a descriptor, and refuses if that failed.
    static Descriptor checked(int fd, const char* what);

    [[nodiscard]] int get() const noexcept { return fd_.load(std::memory_order_relaxed); }
    explicit operator bool() const noexcept { return get() >= 0; }

    // These two take no lock, and allocate nothing.
    static bool is_ours(unsigned number) noexcept;
    static std::optional<unsigned> first_of_ours(unsigned first, unsigned last) noexcept;
    // Under the control lock. Whoever has the descriptor `from` gets `to`, which is a duplicate, instead.
    static void renumber(int from, int to) noexcept;

private:
    void hold(int fd) noexcept;
    int let_go() noexcept;

    std::atomic<int> fd_{-1};  // Atomic for renumber(): the NIC thread waits on some without the lock.
};

}  // namespace anyverbs::nic
