#include "nic/engine.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>

#include "nic/base/fault_guard.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/rendezvous.hpp"
#include "nic/guest/guest.hpp"
#include "nic/inspect/check/checker.hpp"
#include "nic/inspect/explain.hpp"
#include "nic/inspect/inspector.hpp"
#include "nic/inspect/status.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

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

// Libraries that use ours have by now released what they were going to, which is not so in a handler of atexit().
[[gnu::destructor(102)]] void inspect_at_exit() noexcept {
    if (Inspector* inspector = Inspector::if_any()) engine().with_lock_at_exit([inspector] { inspector->on_exit(); });
}

}  // namespace

Engine* the_engine = nullptr;

Engine& Engine::obtain() {
    static Engine* const made = new Engine(read_settings());
    return *made;
}

bool Engine::offer_all_profiles() noexcept {
    Offer before = Offer::usual;
    return offer.compare_exchange_strong(before, Offer::all_profiles) || before == Offer::all_profiles;
}

Engine::Engine(settings::Settings chosen) : settings(std::move(chosen)) {
    first_user();
    const auto names = settings::device_names(settings);
    for (std::size_t i = 0; i < names.size(); ++i) {
        // They would all have the same GIDs, so only the first EFA device and the first other one are on the wire.
        const Profile& profile = profile_of(settings.nics[i]);
        const bool is_first = std::none_of(devices.begin(), devices.end(), [&](const Device& earlier) {
            return earlier.profile().is_efa() == profile.is_efa();
        });
        devices.emplace_back(static_cast<std::uint8_t>(i), names[i], profile, settings.link,
                             settings.net && is_first ? &*settings.net : nullptr);
    }
    enable_explanations(settings.explanations());
    the_engine = this;
    if (settings.check || settings.chaos || !settings.faults.empty() || !settings.pcap.empty())
        Inspector::obtain(*this);
    pthread_atfork(
        [] {
            engine().lifecycle_.lock();
            engine().lock.lock();
        },
        [] {
            engine().lock.unlock();
            engine().lifecycle_.unlock();
        },
        [] { engine().leave_parent(); });
    std::atexit([] { engine().finish_at_exit(); });
    guest::move_in();
}

Engine::~Engine() = default;

Context& Engine::open(Device& device) {
    const std::lock_guard opening(lifecycle_);
    auto context = std::make_unique<Context>(device);
    const Guard guard(lock);
    wear_badge();
    if (inspector != nullptr && inspector->needs_thread()) start();
    if (check::Checker* checker = check::Checker::if_any())
        checker->handles.on_created(context->verbs(), *context, "context");
    contexts_.push_back(*context);
    return *context.release();
}

void Engine::close(Context& context) {
    check::Checker* checker = check::Checker::if_any();
    if (checker != nullptr) {
        const Guard guard(lock);
        checker->on_closing(context);
    }
    context.discard_objects();
    const std::lock_guard closing(lifecycle_);
    {
        const Guard guard(lock);
        if (checker == nullptr) {
            delete &context;
        } else {
            const ibv_context* handle = context.verbs();
            context.~Context();
            checker->handles.bury(handle, &context);
        }
    }
    if (!contexts_.empty()) return;
    if (link) thread.stop();
    const Guard guard(lock);
    stop();
    drop_badge();
    report_counters();
}

void Engine::join_fabric(std::string_view name) {
    settings::Settings wanted;
    try {
        settings::apply(settings::option("--fabric"), "the fabric", name, wanted);
    } catch (const std::invalid_argument& error) {
        throw Refusal(EINVAL, error.what());
    }
    const std::lock_guard joining(lifecycle_);
    {
        const Guard guard(lock);
        if (wanted.fabric == settings.fabric) return;
        const std::uint32_t users = object_counts[static_cast<std::size_t>(ObjectKind::queue_pair)] +
                                    object_counts[static_cast<std::size_t>(ObjectKind::shared_receive_queue)] +
                                    connection_ids + reserved_numbers + doorbells.count();
        if (users != 0) {
            refuse(EBUSY, "{} queue pairs, shared or exported queues, or ids are still on fabric {}. Close them first",
                   users, settings.fabric);
        }
    }
    if (link) thread.stop();
    const Guard guard(lock);
    stop();
    settings.fabric = wanted.fabric;
}

void Engine::start() {
    if (link) return;
    try {
        BiasedLock::enable_favours();
        install_fault_guard();
        reactor.open();
        SeatedWire seated = settings.net ? open_wire(*this) : SeatedWire{};
        wire = std::move(seated.wire);
        link = make_local_link(*this, seated.nodes);
        node = link->node();
        keys.publish_all();
        status_ = std::make_unique<Status>(*this);
        if (inspector != nullptr) inspector->on_start();
        thread.start();
    } catch (...) {
        stop();
        throw;
    }
}

// The thread has ended, or never existed in this process.
void Engine::stop() noexcept {
    reactor.close();
    if (inspector != nullptr) inspector->on_stop();
    status_.reset();
    wire.reset();
    link.reset();
    node = node_count;
}

bool Engine::progress(Look look) noexcept {
    if (!link) [[unlikely]] {
        return false;
    }
    if (rarely(inspector != nullptr)) inspector->progress(look);
    bool busy = link->progress(look);
    if (rarely(wire != nullptr)) busy |= wire->progress(look);
    if (rarely(!unannounced.empty())) announce_completions();
    return runnable.empty() ? busy : run_requesters();
}

std::uint32_t Engine::free_queue_pair_index(const Device& device) {
    start();
    const bool efa = device.profile().is_efa();
    if (efa && node >= low_nodes) {
        refuse(ENOMEM, "fabric {} has {} processes that can use EFA, which is the limit. Separate jobs with --fabric",
               settings.fabric, low_nodes - 1);
    }
    const auto index = queue_pairs.find_free(
        efa, [&](std::uint32_t candidate) { return link->queue_pair_record(candidate).handles == 0; });
    if (!index) refuse(ENOMEM, "all {} queue pair numbers of this process are in use", device.profile().max_qp);
    return *index;
}

void Engine::announce_completions() noexcept {
    while (const ListedQueue* waiting = unannounced.pop_front()) waiting->queue.show();
}

bool Engine::run_requesters() noexcept {
    IntrusiveList<Sender> round;
    round.take(runnable);
    while (Sender* sender = round.pop_front()) sender->run();
    return true;
}

void Engine::catch_up() noexcept {
    doorbells.attend();
    // Bounded, because a peer may keep sending for ever.
    for (int round = 0; round < 16 && progress(); ++round) {
    }
}

void Engine::wait_until(const std::function<bool()>& done) {
    const std::uint64_t deadline = now_ns() + 2'000'000'000;
    while (!done() && now_ns() < deadline) {
        lock.unlock();
        sleep_ns(50'000);
        lock.lock();
    }
}

void Engine::for_each_queue_pair(const std::function<void(QueuePair&)>& action) const {
    for (Context* context = contexts_.first(); context != nullptr; context = contexts_.after(*context)) {
        for (Object* object = context->objects.first(); object != nullptr; object = context->objects.after(*object)) {
            if (object->kind() == ObjectKind::queue_pair) action(static_cast<QueuePair&>(*object));
        }
    }
}

void Engine::report_counters() noexcept {
    if (settings.counters.empty()) return;
    for_each_queue_pair([](QueuePair& queue_pair) { queue_pair.hand_in_counts(); });
    counters.report(settings.counters);
}

void Engine::with_lock_at_exit(const std::function<void()>& action) noexcept {
    for (int tries = 0; tries < 200 && !lock.is_held_by_caller(); ++tries) {
        if (lock.try_lock()) {
            action();
            lock.unlock();
            return;
        }
        sleep_ns(100'000);
    }
}

// Taking the lock lets the NIC thread finish its turn, and so acknowledge what the program may already have seen.
void Engine::finish_at_exit() noexcept {
    with_lock_at_exit([this] {
        if (inspector != nullptr) inspector->let_go();
        if (wire) wire->say_goodbye();
        if (!contexts_.empty()) report_counters();
    });
}

// The child keeps its contexts, domains, regions and completion queues. Queue pairs, the link and the thread stay with
// the parent, and the child gets its own when it makes a queue pair.
void Engine::leave_parent() noexcept {
    lock.forget_other_threads();
    adopt_process();
    pins.leave_parent();
    if (drop_badge()) wear_badge();
    stop();
    pins.find_uninherited([](Pin& pin) { engine().keys.displace(pin); });
    for (Context* context = contexts_.first(); context != nullptr; context = contexts_.after(*context)) {
        context->leave_parent();
    }
    groups.clear();
    opened_queue_pairs.clear();
    shared_files.leave_parent();
    counters = {};
    queue_pairs_made = 0;
    if (inspector != nullptr) inspector->leave_parent();
    lock.unlock();
    lifecycle_.unlock();
}

}  // namespace anyverbs::nic
