#include "nic/base/topology_holder.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"

namespace anyverbs::nic {
namespace {

using settings::Topology;

constexpr std::string_view door_name = "topology";
constexpr long pause_ns = 100'000;

std::string file_name() { return fmt::format("anyverbs-topology-{}", Topology::format); }

}  // namespace

TopologyHolder::Outcome TopologyHolder::obtain(std::string_view fabric, bool create, std::uint64_t patience_ns) {
    const Rendezvous rendezvous(fabric);
    for (const std::uint64_t end_ns = now_ns() + (question_ ? 0 : patience_ns);; sleep_ns(pause_ns)) {
        if (!question_) question_ = rendezvous.connect(door_name);
        if (!question_ && !create) return Outcome::none;
        if (question_ && take_answer()) return Outcome::held;
        if (Descriptor door = question_ || !create ? Descriptor() : rendezvous.claim(door_name)) {
            if (!file_) file_ = make_memory_file(file_name().c_str(), sizeof(Topology));
            bell_ = Descriptor::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor");
            memory_ = Mapping(file_, sizeof(Topology));
            door_ = std::move(door);
            return Outcome::held;
        }
        if (now_ns() >= end_ns) return Outcome::no_answer;
    }
}

// A holder that is ending, or that has too many descriptors in flight, just hangs up.
bool TopologyHolder::take_answer() {
    std::uint64_t format = 0;
    std::array<Descriptor, 3> files;
    const Received answer = receive_message(question_, &format, sizeof format, files);
    if (answer != Received::nothing) question_ = {};
    if (answer != Received::message) return false;
    if (format != Topology::format) refuse(EPROTO, "another version of anyverbs is on this fabric. Use one version");
    if (!files.back()) refuse(EMFILE, "cannot join the fabric: too many open files. Raise the limit with `ulimit -n`");
    memory_ = Mapping(files[0], sizeof(Topology));
    if (!file_) file_ = std::move(files[0]);
    door_ = std::move(files[1]);
    bell_ = std::move(files[2]);
    return true;
}

void TopologyHolder::borrow_file(const Descriptor& socket) {
    if (file_ || !socket) return;
    const std::string wanted = fmt::format("/memfd:{} (deleted)", file_name());
    std::error_code ignored;
    for (const auto& entry :
         std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", peer_pid(socket)), ignored)) {
        if (std::filesystem::read_symlink(entry, ignored) == wanted)
            file_ = Descriptor(open(entry.path().c_str(), O_RDWR | O_CLOEXEC));
    }
}

void TopologyHolder::hand_over() const {
    while (const Descriptor newcomer = Rendezvous::accept(door_))
        send_message(newcomer, &Topology::format, sizeof Topology::format, {file_.get(), door_.get(), bell_.get()});
}

void TopologyHolder::leave_door() noexcept {
    file_ = {};
    door_ = {};
    question_ = {};
}

void TopologyHolder::ring() const noexcept {
    const std::uint64_t one = 1;
    write_bytes(bell_.get(), &one, sizeof one);
}

}  // namespace anyverbs::nic
