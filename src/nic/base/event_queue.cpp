#include "nic/base/event_queue.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

namespace anyverbs::nic {

constexpr int token_flags = EFD_CLOEXEC | EFD_SEMAPHORE;

TokenDescriptor::TokenDescriptor()
    : file_(Descriptor::checked(eventfd(0, token_flags), "create an event descriptor")) {}

void TokenDescriptor::add() noexcept {
    const std::uint64_t one = 1;
    write_bytes(fd(), &one, sizeof one);
}

// Cancellation unwinds through this frame behind the back of ASan, which would leave its poison on the stack.
[[gnu::no_sanitize_address]] bool TokenDescriptor::take() const {
    std::uint64_t token = 0;
    return read(fd(), &token, sizeof token) == sizeof token;
}

void TokenDescriptor::take_if_any() noexcept {
    // Where the kernel lacks RWF_NOWAIT for this file the token stays, and costs a waiter one empty turn.
    std::uint64_t token = 0;
    const iovec piece{&token, sizeof token};
    syscall(SYS_preadv2, fd(), &piece, 1, -1L, -1L, RWF_NOWAIT);
}

void TokenDescriptor::renew_after_fork() noexcept {
    const bool nonblocking = (fcntl(fd(), F_GETFL) & O_NONBLOCK) != 0;
    const Descriptor fresh(eventfd(0, token_flags | (nonblocking ? EFD_NONBLOCK : 0)));
    if (fresh) dup3(fresh.get(), fd(), O_CLOEXEC);
}

}  // namespace anyverbs::nic
