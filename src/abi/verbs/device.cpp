// Devices, contexts, asynchronous events and fork.

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <string>

#include "abi/entry.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/base/misuse.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;

extern "C" {

ibv_device** ibv_get_device_list(int* num_devices) {
    if (num_devices != nullptr) *num_devices = 0;
    return returning_pointer(__func__, [&] {
        auto& devices = nic::Nic::obtain().core.devices;
        auto** list = new ibv_device* [devices.size() + 1] {};
        for (std::size_t i = 0; i < devices.size(); ++i) list[i] = &devices[i];
        if (num_devices != nullptr) *num_devices = static_cast<int>(devices.size());
        return list;
    });
}

void ibv_free_device_list(ibv_device** list) {
    if (list == nullptr) returning_errno(__func__, [] { nic::refuse_null("list"); });
    delete[] list;
}

const char* ibv_get_device_name(ibv_device* device) {
    if (device == nullptr) returning_errno(__func__, [] { nic::refuse_null("device"); });
    return device != nullptr ? &device->name[0] : nullptr;
}

int ibv_get_device_index(ibv_device* device) { return nic::Device::from(device).index(); }

__be64 ibv_get_device_guid(ibv_device* device) { return nic::Device::from(device).guid(); }

ibv_context* ibv_open_device(ibv_device* device) {
    return returning_pointer(__func__, [&] {
        nic::Context& context = nic::Nic::obtain().open(nic::Device::from(given(device, "device")));
        install_device_operations(context.handle.verbs);
        install_memory_operations(context.handle.verbs);
        install_completion_operations(context.handle.verbs);
        install_queue_operations(context.handle.verbs);
        install_ethernet_operations(context.handle.verbs);
        install_checks(*context.verbs());
        return context.verbs();
    });
}

int ibv_close_device(ibv_context* context) {
    return returning_minus_one(__func__, [&] {
        nic::Context& closing = nic::Context::from(given(context, "context"));
        nic::Nic::obtain().close(closing);
    });
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
    nic::Context::Event next{};
    if (!is_usable(context, __func__)) return -1;
    nic::Context& open = nic::Context::from(context);
    // Only the NIC thread hears of the interface.
    const auto start = [&core = open.registry().core] {
        const nic::Guard guard(core.control);
        core.host.start();
    };
    if (open.device().is_on_wire() && returning_errno(__func__, start) != 0) return -1;
    if (!open.wait_for_event(next)) return -1;
    *event = {.event_type = next.type};
    if (next.about == nullptr) {
        event->element.port_num = 1;
    } else {
        // Every other member of the union is a handle.
        event->element.cq = static_cast<ibv_cq*>(const_cast<void*>(next.handle));
    }
    return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
    const auto acknowledge = [](nic::Object& object, std::uint32_t& count) {
        ++std::atomic_ref(count);
        object.acknowledge_events(nic::EventKind::asynchronous, 1);
    };
    const auto& about = event->element;
    switch (event->event_type) {
        case IBV_EVENT_CQ_ERR:
            return acknowledge(nic::CompletionQueue::from(about.cq), about.cq->async_events_completed);
        case IBV_EVENT_SRQ_LIMIT_REACHED:
            return acknowledge(nic::SharedReceiveQueue::from(about.srq), about.srq->events_completed);
        case IBV_EVENT_WQ_FATAL: return acknowledge(nic::WorkQueue::from(about.wq), about.wq->events_completed);
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
        case IBV_EVENT_COMM_EST:
        case IBV_EVENT_SQ_DRAINED:
        case IBV_EVENT_QP_LAST_WQE_REACHED:
            return acknowledge(nic::QueuePair::from(about.qp), about.qp->events_completed);
        default: break;
    }
}

// Nothing is pinned, so a fork needs no preparation.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
int ibv_dontfork_range(void* /*base*/, std::size_t /*size*/) { return 0; }
int ibv_dofork_range(void* /*base*/, std::size_t /*size*/) { return 0; }

const char* ibv_get_sysfs_path() { return "/sys"; }

// Returns the length of the text, without its final newline.
int ibv_read_sysfs_file(const char* folder, const char* name, char* text, std::size_t size) {
    ssize_t length = -1;
    returning_errno(__func__, [&] {
        const nic::Descriptor file(open((std::string(folder) + "/" + name).c_str(), O_RDONLY | O_CLOEXEC));
        if (file) length = read(file.get(), text, size);
    });
    if (length > 0 && text[length - 1] == '\n') --length;
    if (length < 0 || static_cast<std::size_t>(length) == size) return -1;
    text[length] = '\0';
    return static_cast<int>(length);
}

}  // extern "C"
