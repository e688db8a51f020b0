#include "abi/rdmacm/library.hpp"

#include <fcntl.h>

#include <atomic>
#include <utility>

#include "abi/entry.hpp"
#include "nic/base/forks.hpp"
#include "nic/base/race_detector.hpp"
#include "nic/cm/id.hpp"
#include "nic/inspect/check/checker.hpp"

namespace anyverbs::abi::rdmacm {
namespace {

std::atomic<Library*> the_library{nullptr};

// After the libraries that use ours have released what they were going to, and before --check sums up.
[[gnu::destructor(103)]] void report_leaks_at_exit() noexcept {
    const Library* library = the_library;
    if (library == nullptr || nic::check::Checker::if_any() == nullptr) return;
    nic::Nic::existing().with_all_at_exit(
        [library] { nic::check::despite_memory([library] { library->ledger.report_leaks(); }); });
}

}  // namespace

void check_verb(int result, const char* verb) {
    if (result != 0) nic::refuse(result, "{} failed", verb);
}

Library& Library::obtain() {
    if (the_library == nullptr) {
        nic::Nic& own = nic::Nic::obtain();
        const auto no_fork = nic::hold_up_forks();
        if (the_library == nullptr) the_library = nic::race_detector::made(new Library(own));
    }
    return nic::race_detector::found(the_library.load());
}

Library::Library(nic::Nic& own)
    : lock(own.core.control), manager(own.connections), ledger(own.core.settings), devices_(own.core.devices.size()) {
    exists = true;
    // Registered after the NIC's handlers, so ours takes its mutex first, and runs last in the child.
    nic::follow_forks({[] { the_library.load()->opening_.lock(); }, [] { the_library.load()->opening_.unlock(); },
                       [] { the_library.load()->after_fork_child(); }});
}

void Library::after_fork_child() noexcept {
    for (OpenDevice& device : devices_) device.xrcd = nullptr;
    opening_.unlock();
    const nic::Guard guard(lock);
    manager.after_fork_child();
    ledger.after_fork_child();
    ledger.for_each(Ledger::Kind::channel,
                    [](void* channel) { static_cast<EventChannel*>(channel)->events.renew_after_fork(); });
}

rdma_event_channel* Library::create_channel(bool is_programs) {
    const auto channel = std::make_shared<EventChannel>();
    const nic::Guard guard(lock);
    ledger.enter(Ledger::Kind::channel, channel.get(), channel, is_programs);
    return channel.get();
}

std::shared_ptr<EventChannel> Library::find_channel(rdma_event_channel* channel) {
    const nic::Guard guard(lock);
    return std::static_pointer_cast<EventChannel>(ledger.find(Ledger::Kind::channel, channel));
}

void Library::destroy_channel(rdma_event_channel* channel) {
    const nic::Guard guard(lock);
    const auto* created = ledger.creation_of(channel);
    const auto removed = std::static_pointer_cast<EventChannel>(ledger.remove(Ledger::Kind::channel, channel));
    const std::size_t orphans = removed->events.close_ids();
    if (auto* checker = nic::check::Checker::if_any(); checker != nullptr && orphans != 0) {
        checker->findings.add(nic::check::Severity::advice, nic::check::FindingKind::leak,
                              {{"noticed", checker->stacks.here()}, {"created", created}},
                              "an event channel is destroyed before {} of its ids, which can then be neither used nor "
                              "destroyed. Call rdma_destroy_id for each first",
                              orphans);
    }
}

ibv_context* Library::context(std::size_t device) {
    const std::lock_guard guard(opening_);
    nic::Context*& context = devices_.at(device).context;
    if (context == nullptr)
        context = &nic::Context::from(check_verb(ibv_open_device(&manager.core.devices[device]), "ibv_open_device"));
    return context->verbs();
}

ibv_pd* Library::attach_id(std::size_t device) {
    ibv_context* opened = context(device);
    const std::lock_guard guard(opening_);
    nic::ProtectionDomain*& pd = devices_[device].pd;
    if (pd == nullptr) pd = &nic::ProtectionDomain::from(check_verb(ibv_alloc_pd(opened), "ibv_alloc_pd"));
    ++devices_[device].users;
    return &pd->handle;
}

void Library::detach_id(std::size_t device) noexcept {
    const std::lock_guard guard(opening_);
    OpenDevice& open = devices_[device];
    if (--open.users != 0) return;
    nic::ProtectionDomain* pd = std::exchange(open.pd, nullptr);
    // One that is still in use is abandoned, and one that the program has deallocated must not be touched.
    const auto is_unused = [&] {
        const nic::Guard inner(lock);
        const auto& objects = open.context->objects;
        for (nic::Object* object = objects.first(); object != nullptr; object = objects.after(*object)) {
            if (object == pd) return object->users() == 0;
        }
        return false;
    };
    if (is_unused()) ibv_dealloc_pd(&pd->handle);
}

void Library::count_listed(const ibv_context* context, int change) noexcept {
    const std::lock_guard guard(opening_);
    for (OpenDevice& device : devices_) {
        if (device.context != nullptr && device.context->verbs() == context) device.users += change;
    }
}

ibv_xrcd* Library::default_xrcd(std::size_t device) {
    ibv_context* opened = context(device);
    const std::lock_guard guard(opening_);
    nic::XrcDomain*& xrcd = devices_[device].xrcd;
    ibv_xrcd_init_attr attributes{
        .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT};
    if (xrcd == nullptr) xrcd = &nic::XrcDomain::from(check_verb(ibv_open_xrcd(opened, &attributes), "ibv_open_xrcd"));
    return &xrcd->handle;
}

}  // namespace anyverbs::abi::rdmacm

using anyverbs::abi::rdmacm::Library;

extern "C" {

ibv_context** rdma_get_devices(int* num_devices) {
    if (num_devices != nullptr) *num_devices = 0;
    return anyverbs::abi::returning_pointer(__func__, [&] {
        Library& library = Library::obtain();
        const std::size_t count = library.device_count();
        auto list = std::make_unique<ibv_context*[]>(count + 1);  // NOLINT(*-c-arrays)
        int listed = 0;
        for (std::size_t device = 0; device < count; ++device) {
            if (library.manager.core.devices[device].condition() != anyverbs::nic::Condition::dead)
                list[listed++] = library.context(device);
        }
        for (int i = 0; i < listed; ++i) library.count_listed(list[i], 1);
        if (num_devices != nullptr) *num_devices = listed;
        return list.release();
    });
}

void rdma_free_devices(ibv_context** list) {
    if (list == nullptr && !Library::exists) return;  // librdmacm reads the list only once it knows of a device.
    anyverbs::abi::returning_errno(__func__, [&] {
        for (ibv_context** entry = anyverbs::abi::given(list, "list"); *entry != nullptr; ++entry)
            Library::obtain().count_listed(*entry, -1);
        delete[] list;
    });
}

rdma_event_channel* rdma_create_event_channel() {
    return anyverbs::abi::returning_pointer(__func__, [] { return Library::obtain().create_channel(true); });
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
    anyverbs::abi::returning_errno(__func__, [&] { Library::obtain().destroy_channel(channel); });
}

}  // extern "C"
