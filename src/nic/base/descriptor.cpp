#include "nic/base/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <ctime>

#include "nic/base/libc_hooks.hpp"
#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

constexpr unsigned numbers_in_block = 4096;
using Block = std::array<std::atomic<Descriptor*>, numbers_in_block>;

// Nothing is published through these but the fact that a number is ours, so any order will do.
constinit Block first_block{};
constinit std::array<std::atomic<Block*>, 1024> blocks{&first_block};

// Handovers, counted as in a sequence lock. All accesses are sequentially consistent.
constinit std::atomic<std::uint64_t> begun{0};
constinit std::atomic<std::uint64_t> ended{0};
[[gnu::tls_model("initial-exec")]] constinit thread_local unsigned own_handovers = 0;

[[gnu::constructor(101)]] void end_handovers_after_forks() noexcept {
    pthread_atfork(nullptr, nullptr, [] { ended = begun - own_handovers; });
}

std::atomic<Descriptor*>* find_entry(unsigned number) noexcept {
    Block* block = number / numbers_in_block < blocks.size() ? blocks[number / numbers_in_block].load() : nullptr;
    return block != nullptr ? &(*block)[number % numbers_in_block] : nullptr;
}

void list(unsigned number, Descriptor* owner) noexcept {
    if (find_entry(number) == nullptr && number / numbers_in_block < blocks.size()) {
        const long fresh =
            direct_call(SYS_mmap, 0, sizeof(Block), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        Block* none = nullptr;
        if (fresh > 0 &&
            !blocks[number / numbers_in_block].compare_exchange_strong(none, reinterpret_cast<Block*>(fresh)))
            direct_call(SYS_munmap, fresh, sizeof(Block));
    }
    if (auto* entry = find_entry(number)) entry->store(owner);
}

// A destructor must not unwind, and close() is a cancellation point. The bare system call would hide the close from
// ThreadSanitizer, which would then report a race in whichever thread next got the number.
void close_uncancelled(int fd) noexcept {
    int cancellation = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    close(fd);
    pthread_setcancelstate(cancellation, nullptr);
}

}  // namespace

Descriptor::Handover::Handover() noexcept {
    ++own_handovers;
    ++begun;
}

Descriptor::Handover::~Handover() {
    ++ended;
    --own_handovers;
}

Descriptor::Descriptor(int fd) noexcept {
    const int higher = fd >= 0 && fd <= STDERR_FILENO ? fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : -1;
    if (higher >= 0) close_uncancelled(fd);
    hold(higher >= 0 ? higher : fd);
}

Descriptor& Descriptor::operator=(Descriptor other) noexcept {
    const int previous = let_go();
    hold(other.let_go());
    other.hold(previous);
    return *this;
}

Descriptor::~Descriptor() {
    const int fd = let_go();
    if (fd < 0) return;
    const Handover handover;
    list(fd, nullptr);
    close_uncancelled(fd);
}

Descriptor Descriptor::checked(int fd, const char* what) {
    if (fd < 0) refuse_errno(what);
    return Descriptor(fd);
}

bool Descriptor::is_ours(unsigned number) noexcept {
    const auto* entry = find_entry(number);
    return entry != nullptr && entry->load() != nullptr;
}

Descriptor::Holder Descriptor::holder_of(unsigned number) noexcept {
    constexpr int most_tries = 2000;
    constexpr timespec pause{.tv_sec = 0, .tv_nsec = 50'000};
    for (int tries = 0;; ++tries) {
        const std::uint64_t before = ended;
        if (is_ours(number)) return Holder::us;
        if (own_handovers != 0) return Holder::program;  // It is our own close().
        if (direct_call(SYS_fcntl, number, F_GETFD) == -EBADF) return Holder::nobody;
        if (begun == before || tries == most_tries || !is_own_process()) return Holder::program;
        direct_call(SYS_nanosleep, &pause, 0);
    }
}

std::optional<unsigned> Descriptor::first_of_ours(unsigned first, unsigned last) noexcept {
    for (unsigned number = first; number <= last && number < blocks.size() * numbers_in_block; ++number) {
        if (is_ours(number)) return number;
        if (find_entry(number) == nullptr) number |= numbers_in_block - 1;
    }
    return std::nullopt;
}

void Descriptor::renumber(int from, int to) noexcept {
    if (Descriptor* owner = find_entry(from)->exchange(nullptr)) owner->hold(to);
}

void Descriptor::hold(int fd) noexcept {
    fd_.store(fd, std::memory_order_relaxed);
    if (fd >= 0) list(fd, this);
}

int Descriptor::let_go() noexcept { return fd_.exchange(-1, std::memory_order_relaxed); }

}  // namespace anyverbs::nic
