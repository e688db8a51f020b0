
#include "nic/assembly/nic.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "nic/assembly/guest/guest.hpp"
#include "nic/base/explain.hpp"
#include "nic/base/fault_guard.hpp"
#include "nic/base/forks.hpp"
#include "nic/base/race_detector.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/base/threads.hpp"
#include "nic/cm/local_transport.hpp"
#include "nic/cm/wire_transport.hpp"
#include "nic/inspect/capture.hpp"
#include "nic/inspect/capture/connections.hpp"
#include "nic/inspect/capture/medium.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/inspect/status.hpp"
#include "nic/links/eswitch/switch.hpp"
#include "nic/links/roce/steering.hpp"
#include "nic/links/roce/switch_medium.hpp"
#include "nic/links/shm/cancellable.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/efa/profile.hpp"
#include "nic/profiles/generic/profile.hpp"
#include "nic/profiles/mlx5/profile.hpp"

namespace anyverbs::nic {
namespace {

enum class Offer : std::uint8_t { usual, all_profiles, made };
std::atomic<Offer> offer{Offer::usual};

settings::Settings read_settings() {
    try {
        using enum settings::NicKind;
        settings::Settings defaults;
        if (offer == Offer::all_profiles) defaults.nics = {generic, mlx5, efa};
        settings::Settings chosen = settings::from_environment(defaults);
        check_together(chosen);
        offer = Offer::made;
        return chosen;
    } catch (const std::invalid_argument& error) {
        warn("{}", error.what());
        throw Refusal(EINVAL, error.what());
    }
}

const Profile& profile_of(settings::NicKind kind) {
    switch (kind) {
        case settings::NicKind::mlx5: return mlx5::profile();
        case settings::NicKind::efa: return efa::profile();
        default: return generic::profile();
    }
}

capture::File* capture_file() noexcept {
    const Inspector* inspector = Inspector::if_any();
    return inspector != nullptr && inspector->capture() != nullptr ? &inspector->capture()->file() : nullptr;
}

// Libraries that use ours have by now released what they were going to, which is not so in a handler of atexit().
[[gnu::destructor(102)]] void inspect_at_exit() noexcept {
    if (Inspector* inspector = Inspector::if_any())
        Nic::existing().with_all_at_exit([inspector] { inspector->on_exit(); });
}

}  // namespace

Nic& Nic::obtain() {
    static constinit std::atomic<bool> is_made{false};
    if (!is_made) {
        const auto no_fork = hold_up_forks();
        if (!is_made) race_detector::made(new Nic(read_settings()));
        is_made = true;
    }
    return race_detector::found(&existing());
}

bool Nic::offer_all_profiles() noexcept {
    Offer before = Offer::usual;
    return offer.compare_exchange_strong(before, Offer::all_profiles) || before == Offer::all_profiles;
}

Nic::Nic(settings::Settings chosen)
    : core(*this, std::move(chosen)),
      connections(core, [this](cm::Receiver& receiver) { return make_cm_transport(receiver); }) {
    first_user();
    shm::Cancellable::prepare();
    const settings::Settings& settings = core.settings;
    const auto names = settings::device_names(settings);
    for (std::size_t i = 0; i < names.size(); ++i)
        core.devices.emplace_back(static_cast<std::uint8_t>(i), names[i], profile_of(settings.nics[i]).caps, settings);
    enable_explanations(settings.explanations());
    instance = this;
    if (settings.has_wire()) {
        const Exclusive all(core);
        core.workers.join_control();  // The wire hands the connection manager its packets.
    }
    if (settings.check || settings.chaos != 0 || !settings.faults.empty() || !settings.pcap.empty())
        Inspector::obtain(registry);
    follow_topology();
    const auto before = [] {
        instance->lifecycle_.lock();
        instance->forking_.emplace(instance->core);
    };
    const auto in_parent = [] {
        instance->forking_.reset();
        instance->lifecycle_.unlock();
    };
    follow_forks({before, in_parent, [] { instance->after_fork_child(); }});
    std::atexit([] { instance->finish_at_exit(); });
    guest::move_in();
}

Nic::~Nic() = default;

Context& Nic::open(Device& device) {
    follow_topology();
    const std::lock_guard opening(lifecycle_);
    auto context = std::make_unique<Context>(registry, profile_of(core.settings.nics[device.index()]), device);
    const Guard guard(core.control);
    wear_badge();
    if (Inspector* inspector = Inspector::if_any()) {
        if (inspector->needs_thread()) start();
        inspector->on_created(context->verbs(), *context, "context");
    }
    registry.contexts.push_back(*context);
    return *context.release();
}

void Nic::close(Context& context) {
    check::Checker* checker = check::Checker::if_any();
    if (checker != nullptr) {
        const Guard guard(core.control);
        checker->on_closing(context);
    }
    context.discard_objects();
    const std::lock_guard closing(lifecycle_);
    {
        const Guard guard(core.control);
        if (checker == nullptr) {
            delete &context;
        } else {
            const ibv_context* handle = context.verbs();
            context.~Context();
            checker->handles.bury(handle, &context);
        }
    }
    if (!registry.contexts.empty()) return;
    if (core.is_started()) thread_.stop();
    const Exclusive all(core);
    stop();
    drop_badge();
    counts_.report();
}

void Nic::join_fabric(std::string_view name) {
    settings::Settings wanted;
    try {
        settings::apply(settings::option("--fabric"), "the fabric", name, wanted);
    } catch (const std::invalid_argument& error) {
        throw Refusal(EINVAL, error.what());
    }
    const std::lock_guard joining(lifecycle_);
    {
        const Guard guard(core.control);
        if (wanted.fabric == core.settings.fabric) return;
        const std::size_t users = registry.count_of(ObjectKind::queue_pair) +
                                  registry.count_of(ObjectKind::shared_receive_queue) + connections.id_count() +
                                  registry.reserved_numbers + core.doorbells.count();
        if (users != 0)
            refuse(EBUSY, "{} queue pairs, shared or exported queues, or ids are still on fabric {}. Close them first",
                   users, core.settings.fabric);
    }
    if (core.is_started()) thread_.stop();
    const Exclusive all(core);
    stop();
    core.settings.fabric = wanted.fabric;
    core.topology.forget();
    if (Inspector* inspector = Inspector::if_any()) inspector->follow_shared_rules();
}

std::unique_ptr<cm::Transport> Nic::make_cm_transport(cm::Receiver& receiver) {
    capture::File* recording = capture_file();
    auto local = recording != nullptr
                     ? make_recorded_transport(core, *recording, receiver)
                     : cm::make_local_transport(core.settings, core.reactor, core.control.timers, receiver);
    if (core.settings.net.empty()) return local;
    return std::make_unique<cm::WireTransport>(std::move(local), agent_, receiver);
}

shm::NodeChoice Nic::open_wire() {
    if (!core.settings.host) interface_watch_.start();
    Worker& worker = core.workers.first();
    auto [medium, seat] = core.settings.host ? roce::open_switch_medium(worker) : open_medium(worker);
    if (capture::File* recording = capture_file()) medium = roce::recorded(std::move(medium), *recording);
    worker.wire = std::make_unique<roce::RoceLink>(worker, agent_, std::move(medium), seat);
    return {roce::seats, seat};
}

void Nic::start() {
    if (core.is_started()) return;
    const Exclusive all(core);
    try {
        locks::BiasedLock::enable_bias();
        install_fault_guard();
        core.reactor.open();
        node_ = std::make_unique<shm::Node>(core, core.settings.has_wire() ? open_wire() : shm::NodeChoice{});
        core.queues.open(*node_);
        core.fabric = node_.get();
        core.workers.for_each([this](Worker& worker) { connect(worker); });
        core.keys.publish_all();
        counts_.on_start();
        status_ = std::make_unique<StatusServer>(registry, counts_);
        core.topology.start();
        if (Inspector* inspector = Inspector::if_any()) inspector->on_start();
        thread_.start([this] { node_->vouch_with_this_thread(); });
    } catch (...) {
        stop();
        throw;
    }
}

void Nic::connect(Worker& worker) {
    worker.local = std::make_unique<shm::ShmLink>(*node_, worker);
    worker.record = &node_->directory().workers[worker.index];
    worker.refresh();
}

// Meeting a process takes descriptors, and so the control lock, in the middle of a send.
void Nic::join_ethernet() {
    const Exclusive all(core);
    Worker& worker = core.workers.first();
    if (worker.frames) return;
    start();
    core.workers.join_control();
    worker.frames = eswitch::open(worker);
    worker.refresh();
}

// The thread has ended, or never existed in this process.
void Nic::stop() noexcept {
    core.reactor.close();
    core.control.timers.cancel_all();
    if (Inspector* inspector = Inspector::if_any()) inspector->on_stop();
    core.workers.first().frames.reset();
    core.topology.stop();
    status_.reset();
    interface_watch_.stop();
    if (node_) node_->close_connections();
    core.workers.for_each([this](Worker& worker) {
        worker.timers.cancel_all();
        worker.wire.reset();
        worker.local.reset();
        worker.record = &core.unshared_record;
        worker.refresh();
    });
    core.fabric = nullptr;
    core.queues.close();
    node_.reset();
}

void Nic::follow_interface() noexcept {
    {
        const Guard guard(core.control);
        if (!core.is_started()) interface_watch_.catch_up();
        if (core.is_started() && core.topology.get() == nullptr) return;
    }
    follow_topology();
}

// The medium applies partitions and latencies by itself. All other rules need the hooks.
void Nic::follow_topology() noexcept {
    try {
        {
            const Guard guard(core.control);
            core.topology.look();
            if (Inspector::if_any() == nullptr &&
                std::ranges::all_of(core.topology.rules().all(), &settings::FaultRule::concerns_network))
                return;
        }
        Inspector& inspector = Inspector::obtain(registry);
        const Guard guard(core.control);
        inspector.follow_shared_rules();
    } catch (const std::exception& error) {
        complain(error.what());
    }
}

void Nic::finish_unmappings() noexcept {
    if (!registry.pins.oldest_postponed()) return;
    const Exclusive all(core);
    guest::finish_unmappings(registry);
}

void Nic::with_all_at_exit(const std::function<void()>& action) noexcept {
    if (const Exclusive all(core, 200, 100'000); all) action();
}

// Taking the locks lets the NIC thread finish its turn, and so acknowledge what the program may already have seen.
void Nic::finish_at_exit() noexcept {
    with_all_at_exit([this] {
        core.hear_doorbells();
        if (Hooks* hooks = core.hooks()) hooks->let_go();
        if (const auto& wire = core.workers.first().wire) wire->say_goodbye();
        if (!registry.contexts.empty()) counts_.report();
    });
}

// The child keeps its contexts, domains, regions and completion queues. Queue pairs, the links and the thread stay with
// the parent, and the child gets its own when it makes a queue pair.
void Nic::after_fork_child() noexcept {
    core.workers.forget_other_threads();
    adopt_process();
    forget_thread_id();
    thread_.after_fork_child();
    registry.pins.after_fork_child();
    if (drop_badge()) wear_badge();
    stop();
    registry.pins.find_uninherited([](Pin& pin) { instance->core.keys.displace(pin); });
    for (Context* context = registry.contexts.first(); context != nullptr; context = registry.contexts.after(*context))
        context->after_fork_child();
    core.groups.clear();
    core.shared_files.after_fork_child();
    core.gpu.after_fork_child();
    core.unlanded.after_fork_child();
    counts_.after_fork_child();
    registry.queue_pairs_made = 0;
    if (Inspector* inspector = Inspector::if_any()) inspector->after_fork_child();
    forking_.reset();
    lifecycle_.unlock();
}

}  // namespace anyverbs::nic
