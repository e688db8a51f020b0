#include "abi/rdmacm/library.hpp"

#include <fcntl.h>
#include <pthread.h>

#include "abi/entry.hpp"
#include "nic/base/race_detector.hpp"
#include "nic/cm/id.hpp"

namespace anyverbs::abi::rdmacm {

void check_verb(int result, const char* verb) {
    if (result != 0) nic::refuse(result, "{} failed", verb);
}

Library& Library::obtain() {
    static Library* const library = nic::race_detector::made(new Library(nic::Nic::obtain()));
    return nic::race_detector::found(library);
}

Library::Library(nic::Nic& own) : lock(own.core.control), manager(own.connections), devices_(own.core.devices.size()) {
    // Registered after the NIC's handlers, so ours takes its mutex first, and runs last in the child.
    static Library* self = nullptr;
    self = this;
    const int result = pthread_atfork([] { self->opening_.lock(); }, [] { self->opening_.unlock(); },
                                      [] { self->after_fork_child(); });
    if (result != 0) nic::refuse(result, "a fork handler could not be registered");
}

void Library::after_fork_child() noexcept {
    for (OpenDevice& device : devices_) device.xrcd = nullptr;
    opening_.unlock();
    const nic::Guard guard(lock);
    manager.after_fork_child();
    for (const auto& [handle, channel] : channels_) channel->events.renew_after_fork();
}

rdma_event_channel* Library::create_channel() {
    const auto channel = std::make_shared<EventChannel>();
    const nic::Guard guard(lock);
    return channels_.emplace(channel.get(), channel).first->first;
}

std::shared_ptr<EventChannel> Library::find_channel(rdma_event_channel* channel) {
    const nic::Guard guard(lock);
    const auto found = channels_.find(given(channel, "channel"));
    if (found == channels_.end()) nic::refuse(EBADF, "the event channel has been destroyed");
    return found->second;
}

void Library::destroy_channel(rdma_event_channel* channel) noexcept {
    const nic::Guard guard(lock);
    if (const auto entry = channels_.extract(channel)) entry.mapped()->events.close_ids();
}

ibv_context* Library::context(std::size_t device) {
    const std::lock_guard guard(opening_);
    nic::Context*& context = devices_.at(device).context;
    if (context == nullptr)
        context = &nic::Context::from(check_verb(ibv_open_device(&manager.core.devices[device]), "ibv_open_device"));
    return context->verbs();
}

ibv_pd* Library::default_pd(std::size_t device) {
    ibv_context* opened = context(device);
    const std::lock_guard guard(opening_);
    nic::ProtectionDomain*& pd = devices_[device].pd;
    if (pd == nullptr) pd = &nic::ProtectionDomain::from(check_verb(ibv_alloc_pd(opened), "ibv_alloc_pd"));
    return &pd->handle;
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
        for (std::size_t device = 0; device < count; ++device) list[device] = library.context(device);
        if (num_devices != nullptr) *num_devices = static_cast<int>(count);
        return list.release();
    });
}

void rdma_free_devices(ibv_context** list) { delete[] list; }

rdma_event_channel* rdma_create_event_channel() {
    return anyverbs::abi::returning_pointer(__func__, [] { return Library::obtain().create_channel(); });
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
    anyverbs::abi::returning_errno(__func__, [&] { Library::obtain().destroy_channel(channel); });
}

}  // extern "C"
