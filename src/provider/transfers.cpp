// fi_msg and fi_rma: each call is checked, and becomes one call of an Endpoint.
#include <rdma/fi_rma.h>

#include <algorithm>

#include "api/endpoint/queues.hpp"
#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

using std::size_t;
using std::uint64_t;

// The caller's buffers, and the flags of the call.
struct Call {
    const iovec* buffers;
    void** descriptors;
    size_t count;
    void* context;
    uint64_t flags;
};

constexpr uint64_t defaults = 1ULL << 63U;  // The call takes no flags, so the endpoint's apply too.

constexpr uint64_t high_packet_rate = 1ULL << 60U;  // FI_EFA_WR_HIGH_PPS, a hint that we do not pass on.

using Slices = std::array<Slice, EndpointLimits::max_pieces>;

[[gnu::cold, gnu::noinline]] int refuse_call(const Port& port, uint64_t capability) noexcept {
    if (!port.endpoint) return refuse(FI_EOPBADSTATE, "call fi_enable first");
    if (port.is_direct)
        return refuse(FI_EOPBADSTATE, "the program has been given this endpoint's rings, and must post there");
    if ((port.caps & capability) == 0) return refuse(FI_EOPNOTSUPP, "the endpoint was opened without that capability");
    return refuse(FI_EBADFLAGS, "that flag is not supported");
}

// Leaves out the prefix. False if there are too many buffers, or the first is shorter than that.
[[gnu::always_inline]] inline bool measure(const Port& port, const Call& call, size_t& length) noexcept {
    if (call.count > EndpointLimits::max_pieces || (call.count != 0 && call.buffers == nullptr)) return false;
    if (port.prefix != 0 && (call.count == 0 || call.buffers->iov_len < port.prefix)) return false;
    for (size_t i = 0; i < call.count; ++i) length += std::min<size_t>(call.buffers[i].iov_len, 1ULL << 40U);
    length -= port.prefix;
    return true;
}

int refuse_buffers() noexcept {
    return refuse(FI_EINVAL,
                  "a message has at most 2 buffers and a read or write 1; a datagram's first has its prefix");
}

// With `registered`, each buffer must lie in the region of its descriptor, and that must allow `needed`.
[[gnu::always_inline]] inline int resolve(const Port& port, const Call& call, bool registered, Access needed,
                                          Slices& slices) {
    for (size_t i = 0; i < call.count; ++i) {
        const size_t skipped = i == 0 ? port.prefix : 0;
        const size_t length = call.buffers[i].iov_len - skipped;
        if (length == 0) continue;
        if (call.buffers[i].iov_base == nullptr) return refuse(FI_EINVAL, "a buffer is null");
        const Bytes bytes(static_cast<const char*>(call.buffers[i].iov_base) + skipped, length);
        if (!registered) {
            slices[i] = Slice::unregistered(bytes);
            continue;
        }
        const Region* region = port.domain->find_region(call.descriptors != nullptr ? call.descriptors[i] : nullptr);
        if (region == nullptr) {
            return refuse(FI_EINVAL, "a descriptor must be the fi_mr_desc of an open region of this domain");
        }
        if (!has(region->memory.access(), needed)) return refuse(FI_EACCES, "the region needs FI_RECV or FI_READ");
        slices[i] = region->memory.slice(bytes);
    }
    return 0;
}

// Whether the CPU can copy the buffers. Only a descriptor tells.
bool is_on_host(const Port& port, const Call& call) noexcept {
    if (port.domain->regions_beyond_cpu == 0 || call.descriptors == nullptr) [[likely]]
        return true;
    return std::none_of(call.descriptors, call.descriptors + call.count, [&](const void* descriptor) {
        const Region* region = port.domain->find_region(descriptor);
        return region != nullptr && region->memory.as().empty();
    });
}

int refuse_injection() noexcept { return refuse(FI_EOPNOTSUPP, "FI_INJECT needs host memory"); }

// It must leave nothing held back by FI_MORE.
[[gnu::noinline]] int end_refused_call(Port& port, int status) noexcept {
    guarded([&] {
        if (!port.endpoint) return 0;
        port.endpoint.flush();
        return status == -FI_EAGAIN && port.drive() ? 1 : 0;  // So that a caller who only retries gets on.
    });
    return status == -ERANGE ? -FI_EINVAL : status;
}

// Checks what all calls share.
template <class Start>
[[gnu::always_inline]] inline ssize_t post(fid_ep* handle, uint64_t capability, Call call,
                                           const Start& start) noexcept {
    auto& port = static_cast<Port&>(*handle);
    if (port.origin.is_inherited()) [[unlikely]]
        return refuse_inherited();
    const std::lock_guard guard(port.domain->lock);
    const bool receives = capability == FI_RECV;
    const Port::Side& side = receives ? port.receive : port.transmit;
    if ((call.flags & defaults) != 0) call.flags = (call.flags & ~defaults) | side.flags;
    if (!side.selective) call.flags |= FI_COMPLETION;
    if ((call.flags & FI_COMPLETION) == 0) call.context = nullptr;
    const uint64_t allowed =
        receives ? FI_COMPLETION : default_transmit_flags(port.prefix == 0) | FI_REMOTE_CQ_DATA | high_packet_rate;

    const int status = guarded([&]() __attribute__((always_inline)) {
        if (!port.endpoint || (port.caps & capability) == 0 || (call.flags & ~(allowed | FI_MORE)) != 0) [[unlikely]]
            return refuse_call(port, capability);
        size_t length = 0;
        return measure(port, call, length) ? start(port, call, length) : refuse_buffers();
    });
    return status == 0 ? 0 : end_refused_call(port, status);
}

OperationOptions options_of(const Call& call, uint64_t data) noexcept {
    OperationOptions options{.context = static_cast<OperationContext*>(call.context),
                             .more = (call.flags & FI_MORE) != 0};
    if ((call.flags & FI_REMOTE_CQ_DATA) != 0) options.immediate = static_cast<std::uint32_t>(data);
    return options;
}

// SRD's own completion is taken for delivery, as efa-direct takes it.
bool needs_confirmation(const Port& port, const Call& call) noexcept {
    return (call.flags & FI_DELIVERY_COMPLETE) != 0 && port.domain->limits.transport == Transport::dc_target;
}

template <class Start>
[[gnu::noinline]] int start_confirmed(Port& port, OperationKind kind, Peer peer, const OperationOptions& options,
                                      const Start& start) {
    auto& node = detail::node_of<detail::EndpointNode>(port.endpoint);
    OperationOptions first = options;
    first.context = &node.unconfirmed;
    first.more = true;
    if (node.sends_under_way + 2 > node.options.send_depth) return port.endpoint.flush(), -FI_EAGAIN;
    if (!start(first)) return -FI_EAGAIN;
    node.confirm(kind, peer, options);
    return 0;
}

[[gnu::always_inline]] inline ssize_t send(fid_ep* handle, const Call& given, fi_addr_t peer,
                                           uint64_t data = 0) noexcept {
    return post(
        handle, FI_SEND, given, [&](Port & port, const Call& call, size_t length) __attribute__((always_inline)) {
            if (length > ((call.flags & FI_INJECT) != 0 ? port.max_inject : port.max_message)) {
                return refuse(FI_EMSGSIZE,
                              "the message is longer than FI_OPT_MAX_MSG_SIZE, or an inject than inject_size");
            }
            OperationOptions options = options_of(call, data);
            options.inlined = length <= port.max_inject && is_on_host(port, call);
            if ((call.flags & FI_INJECT) != 0 && !options.inlined) return refuse_injection();
            Slices slices;
            if (const int status = resolve(port, call, !options.inlined, Access::none, slices)) return status;
            const auto start = [&](const OperationOptions& how) {
                return port.endpoint.send(peer, std::span(slices).first(call.count), how);
            };
            if (needs_confirmation(port, call)) [[unlikely]]
                return start_confirmed(port, OperationKind::send, peer, options, start);
            return start(options) ? 0 : -FI_EAGAIN;
        });
}

[[gnu::always_inline]] inline ssize_t receive(fid_ep* handle, const Call& given) noexcept {
    return post(
        handle, FI_RECV, given, [&](Port & port, const Call& call, size_t /*length*/) __attribute__((always_inline)) {
            Slices slices;
            if (const int status = resolve(port, call, true, Access::local_write, slices)) return status;
            const OperationOptions options = options_of(call, 0);
            return port.endpoint.receive(std::span(slices).first(call.count), options.context, options.more)
                       ? 0
                       : -FI_EAGAIN;
        });
}

// `way` is FI_READ or FI_WRITE.
ssize_t transfer(fid_ep* handle, uint64_t way, const Call& given, fi_addr_t peer, const fi_rma_iov* remote,
                 uint64_t data = 0) noexcept {
    return post(handle, way, given, [&](Port& port, const Call& call, size_t length) {
        const bool injects = way == FI_WRITE && (call.flags & FI_INJECT) != 0;
        if (injects && length > port.max_inject_write)
            return refuse(FI_EMSGSIZE, "the write is longer than FI_OPT_INJECT_RMA_SIZE");
        if (injects && !is_on_host(port, call)) return refuse_injection();
        if (call.count > 1 || remote == nullptr) return refuse_buffers();
        if (length > port.max_transfer) return refuse(FI_EMSGSIZE, "the transfer is longer than FI_OPT_MAX_RMA_SIZE");
        if (remote->key > UINT32_MAX) return refuse(FI_EINVAL, "a key has 4 bytes. Take it from fi_mr_key");
        Slices slices;
        const Access needed = way == FI_READ ? Access::local_write : Access::none;
        if (const int status = resolve(port, call, !injects, needed, slices)) return status;
        const RemoteBuffer buffer{remote->addr, remote->len, static_cast<std::uint32_t>(remote->key)};
        OperationOptions options = options_of(call, data);
        options.inlined = injects;
        if (way == FI_READ) return port.endpoint.read(peer, slices[0], buffer, options) ? 0 : -FI_EAGAIN;
        const auto start = [&](const OperationOptions& how) {
            return port.endpoint.write(peer, slices[0], buffer, how);
        };
        if (needs_confirmation(port, call)) [[unlikely]]
            return start_confirmed(port, OperationKind::write, peer, options, start);
        return start(options) ? 0 : -FI_EAGAIN;
    });
}

// The forms of a call: with one buffer, with a list, and with a message. Each has its own copy of send() or
// receive(), in which what concerns the other forms falls away.

template <uint64_t Flags>
ssize_t send_one(fid_ep* port, const void* start, size_t length, void* descriptor, uint64_t data, fi_addr_t peer,
                 void* context) noexcept {
    const iovec buffer{const_cast<void*>(start), length};
    return send(port, {&buffer, &descriptor, 1, context, Flags}, peer, data);
}

ssize_t receive_one(fid_ep* port, void* start, size_t length, void* descriptor, fi_addr_t /*peer*/,
                    void* context) noexcept {
    const iovec buffer{start, length};
    return receive(port, {&buffer, &descriptor, 1, context, defaults});
}

template <uint64_t Way, uint64_t Flags = 0>
ssize_t transfer_one(fid_ep* port, const void* start, size_t length, void* descriptor, uint64_t data, fi_addr_t peer,
                     uint64_t address, uint64_t key, void* context) noexcept {
    const iovec buffer{const_cast<void*>(start), length};
    const fi_rma_iov remote{address, length, key};
    return transfer(port, Way, {&buffer, &descriptor, 1, context, defaults | Flags}, peer, &remote, data);
}

template <uint64_t Way, class Start>
ssize_t transfer_plain(fid_ep* port, Start start, size_t length, void* descriptor, fi_addr_t peer, uint64_t address,
                       uint64_t key, void* context) noexcept {
    return transfer_one<Way>(port, start, length, descriptor, 0, peer, address, key, context);
}

template <uint64_t Flags>
ssize_t inject_write(fid_ep* port, const void* start, size_t length, uint64_t data, fi_addr_t peer, uint64_t address,
                     uint64_t key) noexcept {
    const iovec buffer{const_cast<void*>(start), length};
    const fi_rma_iov remote{address, length, key};
    return transfer(port, FI_WRITE, {&buffer, nullptr, 1, nullptr, FI_INJECT | Flags}, peer, &remote, data);
}

template <uint64_t Way>
ssize_t transfer_list(fid_ep* port, const iovec* buffers, void** descriptors, size_t count, fi_addr_t peer,
                      uint64_t address, uint64_t key, void* context) noexcept {
    const fi_rma_iov remote{address, rest, key};
    return transfer(port, Way, {buffers, descriptors, count, context, defaults}, peer, &remote);
}

template <class Message>
Call call_of(const Message& message, uint64_t flags) noexcept {
    return {message.msg_iov, message.desc, message.iov_count, message.context, flags & ~defaults};
}

template <uint64_t Way>
ssize_t transfer_message(fid_ep* port, const fi_msg_rma* message, uint64_t flags) noexcept {
    const fi_rma_iov* remote = message->rma_iov_count == 1 ? message->rma_iov : nullptr;
    return transfer(port, Way, call_of(*message, flags), message->addr, remote, message->data);
}

}  // namespace

fi_ops_msg message_operations{
    .size = sizeof(fi_ops_msg),
    .recv = receive_one,
    .recvv =
        [](fid_ep* port, const iovec* buffers, void** descriptors, size_t count, fi_addr_t, void* context) {
            return receive(port, {buffers, descriptors, count, context, defaults});
        },
    .recvmsg = [](fid_ep* port, const fi_msg* message,
                  uint64_t flags) { return receive(port, call_of(*message, flags)); },
    .send = [](fid_ep* port, const void* start, size_t length, void* descriptor, fi_addr_t peer,
               void* context) { return send_one<defaults>(port, start, length, descriptor, 0, peer, context); },
    .sendv =
        [](fid_ep* port, const iovec* buffers, void** descriptors, size_t count, fi_addr_t peer, void* context) {
            return send(port, {buffers, descriptors, count, context, defaults}, peer);
        },
    .sendmsg = [](fid_ep* port, const fi_msg* message,
                  uint64_t flags) { return send(port, call_of(*message, flags), message->addr, message->data); },
    .inject = [](fid_ep* port, const void* start, size_t length,
                 fi_addr_t peer) { return send_one<FI_INJECT>(port, start, length, nullptr, 0, peer, nullptr); },
    .senddata = send_one<defaults | FI_REMOTE_CQ_DATA>,
    .injectdata =
        [](fid_ep* port, const void* start, size_t length, uint64_t data, fi_addr_t peer) {
            return send_one<FI_INJECT | FI_REMOTE_CQ_DATA>(port, start, length, nullptr, data, peer, nullptr);
        },
};

fi_ops_rma memory_operations{
    .size = sizeof(fi_ops_rma),
    .read = transfer_plain<FI_READ, void*>,
    .readv = transfer_list<FI_READ>,
    .readmsg = transfer_message<FI_READ>,
    .write = transfer_plain<FI_WRITE, const void*>,
    .writev = transfer_list<FI_WRITE>,
    .writemsg = transfer_message<FI_WRITE>,
    .inject = [](fid_ep* port, const void* start, size_t length, fi_addr_t peer, uint64_t address,
                 uint64_t key) { return inject_write<0>(port, start, length, 0, peer, address, key); },
    .writedata = transfer_one<FI_WRITE, FI_REMOTE_CQ_DATA>,
    .injectdata = inject_write<FI_REMOTE_CQ_DATA>,
};

}  // namespace anyverbs::provider
