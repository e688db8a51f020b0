#include "api/waiting.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <csignal>

#include "api/failure.hpp"

namespace anyverbs::detail {

Descriptor::Descriptor(const char* call, int number) : number_(number) {
    if (number >= 0) return;
    const int error = errno;
    throw Error(call, error, error == EMFILE ? no_free_descriptor : "");
}

Descriptor make_bell() { return {"eventfd", eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)}; }

Descriptor make_poller(std::initializer_list<int> sources) {
    Descriptor poller("epoll_create1", epoll_create1(EPOLL_CLOEXEC));
    for (const int source : sources) add_source(poller, source);
    return poller;
}

void add_source(const Descriptor& poller, int source, void* tag, std::uint32_t events) {
    epoll_event interest{.events = events, .data = {.ptr = tag}};
    if (epoll_ctl(poller.get(), EPOLL_CTL_ADD, source, &interest) != 0) throw Error("epoll_ctl", errno, "");
}

std::thread start_thread(std::function<void()> body) {
    struct Blocking {
        Blocking() {
            sigset_t blocked;
            sigfillset(&blocked);
            for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP}) sigdelset(&blocked, fault);
            pthread_sigmask(SIG_SETMASK, &blocked, &before);
        }
        Blocking(const Blocking&) = delete;
        ~Blocking() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
        sigset_t before{};
    } const blocking;
    try {
        return std::thread(std::move(body));
    } catch (const std::system_error&) {
        fail("pthread_create", EAGAIN, "no thread can be started. Raise `ulimit -u`");
    }
}

void make_nonblocking(int descriptor) {
    const int flags = fcntl(descriptor, F_GETFL);
    if (flags < 0 || fcntl(descriptor, F_SETFL, flags | O_NONBLOCK) != 0) throw Error("fcntl", errno, "");
}

bool sleep_on(std::initializer_list<int> descriptors, const Deadline& deadline) {
    const Timeout left = deadline.left();
    if (left == no_wait) return false;
    std::array<pollfd, 4> watched{};
    nfds_t count = 0;
    for (const int descriptor : descriptors) watched.at(count++) = {.fd = descriptor, .events = POLLIN};
    const timespec time{.tv_sec = left.count() / 1'000'000'000, .tv_nsec = left.count() % 1'000'000'000};
    if (ppoll(watched.data(), count, &time, nullptr) < 0 && errno != EINTR) throw Error("ppoll", errno, "");
    return true;
}

void check_empty(const char* call) {
    if (errno != EAGAIN && errno != EINTR) refused(call, errno);
    take_cause();
}

}  // namespace anyverbs::detail
