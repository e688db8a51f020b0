#include "nic/transport/shared_topology.hpp"

#include <cerrno>
#include <exception>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

// If every holder is stopped, this process goes on, and learns of the rules when one of them does.
constexpr std::uint64_t patience_ns = 500'000'000;
constexpr std::uint64_t retry_ns = 50'000'000;

}  // namespace

SharedTopology::SharedTopology(const settings::Settings& settings, Reactor& reactor, TimerQueue& timers)
    : settings_(settings),
      reactor_(reactor),
      retry_(timers, [this] { note_news(); }),
      is_needed_(settings.host.has_value()) {}

void SharedTopology::look() noexcept {
    if (is_started_ ? door_watch_.has_value() : get() != nullptr) return;
    try {
        using enum TopologyHolder::Outcome;
        const auto outcome =
            holder_.door() ? held : holder_.obtain(settings_.fabric, is_started_ && is_needed_, patience_ns);
        if (outcome == no_answer && is_started_) retry_.start(retry_ns);
        if (outcome != held) return;
        rules_.attach(get());
        // A host keeps its devices, and a process that only looks gives it none.
        auto& equipment = get()->equipment[settings::Topology::row_of(settings_.host)];
        if (!settings_.host || (is_started_ && equipment.load().count == 0))
            equipment = settings::Topology::Equipment::of(settings_);
        is_started_ ? watch() : holder_.leave_door();
    } catch (const std::exception& error) {
        if (is_needed_) complain(error.what());
    }
}

const Descriptor& SharedTopology::hold() {
    is_needed_ = true;
    look();
    holder_.borrow_file();
    if (!holder_.file())
        refuse(ETIMEDOUT, "the other processes of fabric {} do not answer. Let a stopped one go on", settings_.fabric);
    return holder_.file();
}

void SharedTopology::watch() {
    bell_watch_.emplace(
        reactor_, holder_.bell().get(), [this] { note_news(); }, true);
    door_watch_.emplace(reactor_, holder_.door().get(), [this] { answer(); });
}

void SharedTopology::answer() {
    try {
        holder_.hand_over();
    } catch (const std::exception& error) {
        complain(error.what());
        door_watch_.reset();  // The door stays readable, so watching it now would spin.
        retry_.start(retry_ns);
    }
}

void SharedTopology::start() noexcept {
    is_started_ = true;
    look();
    note_news();
}

void SharedTopology::stop() noexcept {
    is_started_ = false;
    retry_.cancel();
    door_watch_.reset();
    bell_watch_.reset();
    holder_.leave_door();
}

void SharedTopology::forget() noexcept {
    rules_.attach(nullptr);
    holder_ = {};
}

}  // namespace anyverbs::nic
