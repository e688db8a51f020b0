#include "confinement.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <fstream>
#include <future>

#include "support/processes.hpp"

namespace anyverbs::test {
namespace {

int install_filter(std::array<std::uint32_t, 2> calls, std::uint32_t for_those, std::uint32_t for_others,
                   unsigned flags) {
    std::array<sock_filter, 5> program{{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[0], 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[1], 1, 0),
        BPF_STMT(BPF_RET | BPF_K, for_others),
        BPF_STMT(BPF_RET | BPF_K, for_those),
    }};
    const sock_fprog filter{program.size(), program.data()};
    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    return static_cast<int>(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter));
}

void filter_direct_copy(std::uint32_t action) {
    must(install_filter({SYS_process_vm_readv, SYS_process_vm_writev}, action, SECCOMP_RET_ALLOW,
                        SECCOMP_FILTER_FLAG_TSYNC));
}

}  // namespace

void deny_call(long number, int error) {
    const auto call = static_cast<std::uint32_t>(number);
    must(install_filter({call, call}, SECCOMP_RET_ERRNO | static_cast<std::uint32_t>(error), SECCOMP_RET_ALLOW,
                        SECCOMP_FILTER_FLAG_TSYNC));
}

void deny_direct_copy(int error) { filter_direct_copy(SECCOMP_RET_ERRNO | static_cast<std::uint32_t>(error)); }

void forbid_direct_copy() { filter_direct_copy(SECCOMP_RET_KILL_PROCESS); }

bool direct_copy_works() {
    char byte = 0;
    Child child([](Channel& parent) { parent.barrier(); });
    const iovec both{&byte, 1};
    const bool works = process_vm_readv(child.pid(), &both, 1, &both, 1, 0) == 1;
    child.channel().barrier();
    return works;
}

void with_limit(int resource, std::size_t limit, const std::function<void()>& body) {
    rlimit usual{};
    must(getrlimit(resource, &usual));
    const rlimit tight{limit, usual.rlim_max};
    must(setrlimit(resource, &tight));
    body();
    must(setrlimit(resource, &usual));
}

void watch_system_calls(const std::function<void()>& body, const std::function<void(int)>& before) {
    watch_system_call_arguments(body, [&](int call, long) { before(call); });
}

void watch_system_call_arguments(const std::function<void()>& body, const std::function<void(int, long)>& before) {
    std::atomic<int> announced = 0;
    std::atomic<bool> finished = false;
    auto watched = std::async(std::launch::async, [&] {
        announced = install_filter({SYS_sched_yield, SYS_sched_yield}, SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF,
                                   SECCOMP_FILTER_FLAG_NEW_LISTENER);
        body();
        finished = true;
    });
    wait_until([&] { return announced != 0; });
    const Descriptor listener(announced);
    must(listener.get() < 0 ? ENOSYS : 0);
    // The listener hangs up when the thread has ended.
    for (pollfd state{listener.get(), POLLIN, 0}; poll(&state, 1, -1) == 1 && (state.revents & POLLIN) != 0;) {
        seccomp_notif call{};
        if (ioctl(listener.get(), SECCOMP_IOCTL_NOTIF_RECV, &call) == 0) {
            if (!finished) before(call.data.nr, static_cast<long>(call.data.args[0]));
            seccomp_notif_resp verdict{.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
            ioctl(listener.get(), SECCOMP_IOCTL_NOTIF_SEND, &verdict);
        }
    }
    watched.get();
}

std::size_t count_system_calls(const std::function<void()>& body) {
    std::size_t count = 0;
    watch_system_calls(body, [&](int) { ++count; });
    return count;
}

bool enter_namespaces(int kinds) {
    if (unshare(kinds) != 0) {
        const uid_t user = geteuid();
        const gid_t group = getegid();
        if (unshare(kinds | CLONE_NEWUSER) != 0 || !(std::ofstream("/proc/self/setgroups") << "deny" << std::flush) ||
            !(std::ofstream("/proc/self/uid_map") << user << ' ' << user << " 1" << std::flush) ||
            !(std::ofstream("/proc/self/gid_map") << group << ' ' << group << " 1" << std::flush)) {
            return false;
        }
    }
    // Otherwise later mounts would show outside too.
    return (kinds & CLONE_NEWNS) == 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

bool namespaces_allowed(int kinds) {
    Child probe([=](Channel& parent) {
        parent.tell(enter_namespaces(kinds));
        _exit(0);  // The leak checker cannot work in a new PID namespace.
    });
    return probe.channel().hear<bool>();
}

}  // namespace anyverbs::test
