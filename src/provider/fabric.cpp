// The provider's entry point, its log, the fabric and event queues.
#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>

#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

// Nothing here is asynchronous or connected, so it holds only what the caller writes.
struct EventQueue : Object<fid_eq> {
    using Object::Object;

    Use<Fabric> fabric;
    // With FI_WAIT_FD: an eventfd that counts the events, and an epoll of it, which unlike it is never writable.
    detail::Descriptor tokens;
    detail::Descriptor descriptor;
    std::mutex mutex;
    std::condition_variable written;
    std::deque<std::pair<std::uint32_t, std::string>> events;
};

ssize_t wait_for_event(fid_eq* handle, std::uint32_t* type, void* buffer, std::size_t size, int timeout,
                       std::uint64_t flags) noexcept {
    auto& queue = static_cast<EventQueue&>(*handle);
    if (queue.origin.is_inherited()) return refuse_inherited();
    std::unique_lock lock(queue.mutex);
    const auto has_event = [&] { return !queue.events.empty(); };
    if (timeout < 0) queue.written.wait(lock, has_event);
    if (!queue.written.wait_for(lock, std::chrono::milliseconds(timeout), has_event)) return -FI_EAGAIN;
    const auto& [kind, bytes] = queue.events.front();
    if (size < bytes.size()) return -FI_ETOOSMALL;
    *type = kind;
    const auto length = static_cast<ssize_t>(bytes.copy(static_cast<char*>(buffer), size));
    if ((flags & FI_PEEK) != 0) return length;
    queue.events.pop_front();
    if (eventfd_t one = 0; queue.tokens.get() >= 0) eventfd_read(queue.tokens.get(), &one);
    return length;
}

ssize_t write_event(fid_eq* handle, std::uint32_t type, const void* bytes, std::size_t size, std::uint64_t) noexcept {
    return guarded([&]() -> ssize_t {
        auto& queue = static_cast<EventQueue&>(*handle);
        if (queue.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(queue.mutex);
        queue.events.emplace_back(type, std::string(static_cast<const char*>(bytes), size));
        if (queue.tokens.get() >= 0) eventfd_write(queue.tokens.get(), 1);
        queue.written.notify_all();
        return static_cast<ssize_t>(size);
    });
}

fi_ops event_queue_basics = basic_operations<EventQueue>(unsupported, [](fid* handle, int command, void* result) {
    const int descriptor = from<EventQueue>(handle).descriptor.get();
    if (command != FI_GETWAIT) return -FI_ENOSYS;
    if (descriptor < 0) return -FI_ENODATA;
    *static_cast<int*>(result) = descriptor;
    return 0;
});

fi_ops_eq event_queue_operations{
    .size = sizeof(fi_ops_eq),
    .read = [](fid_eq* queue, std::uint32_t* type, void* buffer, std::size_t size,
               std::uint64_t flags) { return wait_for_event(queue, type, buffer, size, 0, flags); },
    .readerr = [](fid_eq*, fi_eq_err_entry*, std::uint64_t) -> ssize_t { return -FI_EAGAIN; },
    .write = write_event,
    .sread = wait_for_event,
    .strerror = [](fid_eq*, int code, const void*, char* buffer,
                   std::size_t size) { return copy_text(core.describe_error(code), buffer, size); },
};

int open_event_queue(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** result, void* context) noexcept {
    return guarded([&] {
        if (attributes == nullptr) return refuse(FI_EINVAL, "fi_eq_open needs attributes");
        const fi_wait_obj wait = attributes->wait_obj;
        if (wait != FI_WAIT_NONE && wait != FI_WAIT_UNSPEC && wait != FI_WAIT_FD && wait != FI_WAIT_YIELD) {
            return refuse(FI_ENOSYS, "the only wait object is FI_WAIT_FD");
        }
        auto queue = std::make_unique<EventQueue>(FI_CLASS_EQ, event_queue_basics, context);
        queue->ops = &event_queue_operations;
        queue->fabric = Use(static_cast<Fabric&>(*fabric));
        if (wait == FI_WAIT_FD) {
            queue->tokens = {"eventfd", eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE)};
            queue->descriptor = detail::make_poller({queue->tokens.get()});
        }
        *result = queue.release();
        return 0;
    });
}

int try_wait_on_all(fid_fabric*, fid** objects, int count) noexcept {
    return guarded([&] {
        for (int i = 0; i < count; ++i) {
            if (objects[i]->fclass == FI_CLASS_EQ) {
                auto& queue = from<EventQueue>(objects[i]);
                if (queue.origin.is_inherited()) return refuse_inherited();
                if (const std::lock_guard guard(queue.mutex); !queue.events.empty()) return -FI_EAGAIN;
            } else if (const int status = try_wait(objects[i])) {
                return status;
            }
        }
        return 0;
    });
}

fi_ops fabric_basics = basic_operations<Fabric>();

fi_ops_fabric fabric_operations{
    .size = sizeof(fi_ops_fabric),
    .domain = open_domain,
    .passive_ep = unsupported,
    .eq_open = open_event_queue,
    .wait_open = unsupported,
    .trywait = try_wait_on_all,
    .domain2 = [](fid_fabric* fabric, fi_info* info, fid_domain** result, std::uint64_t flags,
                  void* context) { return flags != 0 ? -FI_ENOSYS : open_domain(fabric, info, result, context); },
};

int open_fabric(fi_fabric_attr* attributes, fid_fabric** result, void* context) noexcept {
    return guarded([&] {
        if (std::strcmp(attributes->name, fabric_name) != 0) return refuse(FI_ENODATA, "the one fabric is 'anyverbs'");
        auto fabric = std::make_unique<Fabric>(FI_CLASS_FABRIC, fabric_basics, context);
        fabric->ops = &fabric_operations;
        fabric->api_version = attributes->api_version;
        *result = fabric.release();
        return 0;
    });
}

// libfabric writes to it.
fi_provider this_provider{.version = FI_VERSION(ANYVERBS_MAJOR, ANYVERBS_MINOR),
                          .name = "anyverbs",
                          .getinfo = get_info,
                          .fabric = open_fabric,
                          .cleanup = [] {}};

// libfabric lists its utility layers first, so whoever asked for "anyverbs" would get ofi_rxd over our datagrams in
// place of the reliable type. It spares its own efa and shm that by a flag in fi_provider::context, for which there is
// no public call. With the flag, "anyverbs;ofi_rxd" still works.
void decline_unasked_layers() noexcept {
    constexpr std::size_t offset = sizeof(int) + sizeof(bool);  // After the provider's type and its logging flag.
    reinterpret_cast<unsigned char*>(&this_provider.context)[offset] = 1;
}

// A program may have loaded libfabric privately, or have it linked in.
bool find_core() noexcept {
    void* library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
    const auto find = [&]<class Function>(Function& function, const char* name) {
        function = reinterpret_cast<Function>(dlsym(library != nullptr ? library : RTLD_DEFAULT, name));
        return function != nullptr;
    };
    const bool found = find(core.duplicate_info, "fi_dupinfo") && find(core.free_info, "fi_freeinfo") &&
                       find(core.describe_error, "fi_strerror") && find(core.version, "fi_version") &&
                       find(core.logs, "fi_log_enabled") && find(core.log, "fi_log");
    if (library != nullptr) dlclose(library);
    return found;
}

}  // namespace

Core core;

int refuse(int code, const char* cause) noexcept {
    if (core.logs(&this_provider, FI_LOG_WARN, FI_LOG_CORE) != 0) {
        core.log(&this_provider, FI_LOG_WARN, FI_LOG_CORE, __func__, __LINE__, "%s\n", cause);
    }
    return -code;
}

int refuse_inherited() noexcept {
    return refuse(FI_EBADF,
                  "this stayed with the parent process at fork. Open a new domain, or fork before opening one");
}

int refuse_exception() noexcept {
    try {
        throw;
    } catch (const Error& error) {
        return refuse(error.code().value() == EBADMSG ? FI_EINVAL : error.code().value(), error.what());
    } catch (const std::bad_alloc& error) {
        return refuse(FI_ENOMEM, error.what());
    } catch (const std::exception& error) {
        return refuse(FI_EOTHER, error.what());
    }
}

const char* copy_text(std::string_view text, char* buffer, std::size_t size) noexcept {
    if (buffer == nullptr || size == 0) return text.data();
    buffer[text.copy(buffer, size - 1)] = '\0';
    return buffer;
}

}  // namespace anyverbs::provider

extern "C" FI_EXT_INI {
    using namespace anyverbs::provider;
    if (!find_core()) return nullptr;
    // libfabric skips a provider that is older than its caller. All of 1.x and 2.x share what we use of the ABI.
    this_provider.fi_version = std::min<std::uint32_t>(core.version(), FI_VERSION(2, 0xffff));
    if (core.version() == this_provider.fi_version) decline_unasked_layers();
    return &this_provider;
}
