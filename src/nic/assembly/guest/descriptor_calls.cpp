// A program may close every descriptor that it does not need, or put one of its own at any number. Ours stay open.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <optional>

#include "nic/assembly/guest/guest.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/base/threads.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::guest {

std::optional<long> on_close(const SystemCall& call) noexcept {
    const Descriptor::Holder holder = Descriptor::holder_of(static_cast<unsigned>(call.arguments[0]));
    if (holder == Descriptor::Holder::nobody) return -EBADF;  // It could be ours by the time that the call is made.
    if (holder == Descriptor::Holder::us && is_own_process()) return 0;
    return std::nullopt;
}

std::optional<long> on_close_range(const SystemCall& call) noexcept {
    auto first = static_cast<unsigned>(call.arguments[0]);
    const auto last = static_cast<unsigned>(call.arguments[1]);
    auto flags = static_cast<unsigned>(call.arguments[2]);
    if (first > last || !is_own_process()) return std::nullopt;
    // A program with one thread shares its table with nobody that it knows of.
    if ((flags & unshare_first) != 0 && Nic::existing().core.is_started() && count_threads().count == 2)
        flags &= ~unshare_first;
    // The NIC thread must not get a number of the range meanwhile, but that is worth only a short wait.
    const Exclusive all(Nic::existing().core, 500, 50'000);
    // Any other flag only marks them.
    while (const std::optional<unsigned> ours =
               (flags & ~unshare_first) == 0 ? Descriptor::first_of_ours(first, last) : std::nullopt) {
        if (const long result = *ours != first ? direct_call(call.number, first, *ours - 1, flags) : 0; result != 0)
            return result;
        first = *ours + 1;
    }
    return first <= last ? direct_call(call.number, first, last, flags) : 0;
}

std::optional<long> on_duplicate(const SystemCall& call) noexcept {
    const auto wanted = static_cast<int>(call.arguments[1]);
    Core& core = Nic::existing().core;
    if (wanted == static_cast<int>(call.arguments[0]) || !is_own_process()) return std::nullopt;
    // Even a number that is free may be just about to become ours, but that is worth only a short wait.
    const bool was_ours = Descriptor::is_ours(wanted);
    const Exclusive all(core, was_ours ? -1 : 500, 50'000);
    if (!all) return was_ours ? std::optional<long>(-EBUSY) : std::nullopt;  // A signal handler has interrupted us.
    if (!Descriptor::is_ours(wanted)) return call.make();
    const long spare = direct_call(SYS_fcntl, wanted, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (spare < 0) return spare;
    core.reactor.renumber(wanted, static_cast<int>(spare));
    Descriptor::renumber(wanted, static_cast<int>(spare));
    const long result = call.make();
    if (result < 0) direct_call(SYS_close, wanted);
    return result;
}

}  // namespace anyverbs::nic::guest
