// Opening, binding and enabling endpoints, and their options. Their transfers are in transfers.cpp.
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <cstring>

#include "api/endpoint/queues.hpp"
#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

// The FI_OPT_ names that the 1.17 headers lack.
namespace option {
constexpr int cuda_api_permitted = 10;
constexpr int shared_memory_permitted = 11;
constexpr int max_msg_size = 12;
constexpr int max_rma_size = 14;
constexpr int inject_msg_size = 16;
constexpr int inject_rma_size = 18;
constexpr int emulated_read = FI_OPT_EFA_RNR_RETRY + 1;
constexpr int emulated_write = FI_OPT_EFA_RNR_RETRY + 2;
constexpr int use_device_rdma = FI_OPT_EFA_RNR_RETRY + 4;
constexpr int sendrecv_in_order = FI_OPT_EFA_RNR_RETRY + 5;
constexpr int write_in_order = FI_OPT_EFA_RNR_RETRY + 6;
constexpr int homogeneous_peers = FI_OPT_EFA_RNR_RETRY + 7;
constexpr int unsolicited_writes = FI_OPT_EFA_RNR_RETRY + 8;
}  // namespace option

constexpr std::pair<std::uint64_t, OperationKind> countable[] = {{FI_SEND, OperationKind::send},
                                                                 {FI_RECV, OperationKind::receive},
                                                                 {FI_READ, OperationKind::read},
                                                                 {FI_WRITE, OperationKind::write},
                                                                 {FI_REMOTE_WRITE, OperationKind::remote_write}};

using detail::EfaCounter;
constexpr std::pair<std::uint64_t, std::uint32_t> countable_on_device[] = {
    {FI_SEND, EfaCounter::sends},
    {FI_RECV, EfaCounter::receives},
    {FI_READ, EfaCounter::reads},
    {FI_WRITE, EfaCounter::writes},
    {FI_REMOTE_READ, EfaCounter::remote_reads},
    {FI_REMOTE_WRITE, EfaCounter::remote_writes}};

int get_option(fid* handle, int level, int name, void* value, std::size_t* size) noexcept {
    if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
    const auto give = [&](auto answer) {
        if (*size < sizeof answer) return -FI_ETOOSMALL;
        std::memcpy(value, &answer, *size = sizeof answer);
        return 0;
    };
    const auto& port = from<Port>(handle);
    if (port.origin.is_inherited()) return refuse_inherited();
    const std::lock_guard guard(port.domain->lock);
    switch (name) {
        case FI_OPT_EFA_RNR_RETRY: return give(std::size_t{port.options.rnr_retries});
        case option::max_msg_size: return give(port.max_message);
        case option::max_rma_size: return give(port.max_transfer);
        case option::inject_msg_size: return give(port.max_inject);
        case option::inject_rma_size: return give(port.max_inject_write);
        case option::unsolicited_writes: return give(!port.options.writes_take_receives);
        case FI_OPT_FI_HMEM_P2P: return give(int{FI_HMEM_P2P_REQUIRED});
        case option::emulated_read:
        case option::emulated_write: return give(false);
        default: return -FI_ENOPROTOOPT;
    }
}

int set_rnr_retries(Port& port, std::size_t retries) noexcept {
    if (port.endpoint || retries > 7)
        return refuse(FI_EINVAL, "the RNR retry count is 0 to 7, and set before fi_enable");
    if (port.domain->type == EndpointType::datagram) return 0;
    if (!port.domain->limits.rnr_retries) return refuse(FI_ENOSYS, "this device always retries for ever");
    port.options.rnr_retries = static_cast<std::uint8_t>(retries);
    return 0;
}

int set_option(fid* handle, int level, int name, const void* value, std::size_t size) noexcept {
    if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
    const auto take = [&](auto given, const auto& apply) -> int {
        if (size != sizeof given || value == nullptr) return refuse(FI_EINVAL, "this option has another size");
        std::memcpy(&given, value, size);
        return apply(given);
    };
    const auto lower = [&](std::size_t& setting, std::size_t limit) {
        return take(std::size_t{}, [&](std::size_t given) {
            if (given > limit) return refuse(FI_EINVAL, "a size cannot be set above the one that fi_getopt first gave");
            setting = given;
            return 0;
        });
    };
    auto& port = from<Port>(handle);
    if (port.origin.is_inherited()) return refuse_inherited();
    const std::lock_guard guard(port.domain->lock);
    const EndpointLimits& limits = port.domain->limits;
    switch (name) {
        case FI_OPT_EFA_RNR_RETRY:
            return take(std::size_t{}, [&](std::size_t retries) { return set_rnr_retries(port, retries); });
        case option::max_msg_size: return lower(port.max_message, limits.max_message);
        case option::max_rma_size: return lower(port.max_transfer, limits.max_write);
        case option::inject_msg_size: return lower(port.max_inject, limits.max_inline);
        case option::inject_rma_size:
            return lower(port.max_inject_write, limits.max_write != 0 ? limits.max_inline : 0);
        case option::unsolicited_writes:
            return take(char{}, [&](char on) {
                if (port.endpoint) return refuse(FI_EOPBADSTATE, "set this before fi_enable");
                port.options.writes_take_receives = on == 0;
                return 0;
            });
        case FI_OPT_FI_HMEM_P2P:
            return take(int{}, [](int mode) {
                return mode == FI_HMEM_P2P_DISABLED              ? -FI_EOPNOTSUPP
                       : mode < 0 || mode > FI_HMEM_P2P_DISABLED ? -FI_EINVAL
                                                                 : 0;
            });
        case option::cuda_api_permitted:
        case option::homogeneous_peers:
        case option::shared_memory_permitted: return take(char{}, [](char) { return 0; });
        case option::use_device_rdma:
            return take(char{}, [&](char on) { return on == 0 && (port.caps & FI_RMA) != 0 ? -FI_EOPNOTSUPP : 0; });
        case option::sendrecv_in_order:
        case option::write_in_order: return take(char{}, [](char on) { return on != 0 ? -FI_EOPNOTSUPP : 0; });
        default: return -FI_ENOPROTOOPT;
    }
}

int bind_queue(Port& port, Queue& queue, std::uint64_t flags) noexcept {
    const bool transmits = (flags & FI_TRANSMIT) != 0;
    const bool receives = (flags & FI_RECV) != 0;
    if ((!transmits && !receives) || (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) != 0) {
        return refuse(FI_EBADFLAGS,
                      "bind a queue with FI_TRANSMIT, FI_RECV or both, and perhaps FI_SELECTIVE_COMPLETION");
    }
    if ((transmits && port.transmit.queue) || (receives && port.receive.queue)) {
        return refuse(FI_EINVAL, "that direction has a queue already");
    }
    for (Port::Side* side : {transmits ? &port.transmit : nullptr, receives ? &port.receive : nullptr}) {
        if (side == nullptr) continue;
        side->queue = Use(queue);
        side->selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
    }
    return 0;
}

// Only the device sees what peers read and write. Without FI_RMA_EVENT, a counter has only their writes with data.
int bind_counter(Port& port, Counter& counter, std::uint64_t flags) {
    if ((flags & ~(FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0) {
        return refuse(FI_EBADFLAGS, "bind a counter with the flags of the operations to count");
    }
    if ((flags & port.counted) != 0) return refuse(FI_EINVAL, "that operation has a counter already");
    const std::uint64_t by_peers = (port.caps & FI_RMA_EVENT) != 0 ? FI_REMOTE_READ | FI_REMOTE_WRITE : 0;
    const std::uint64_t on_device = counter.is_all_on_device ? flags : flags & by_peers;
    std::uint32_t work = 0;
    for (const auto& [flag, its] : countable_on_device) work |= (on_device & flag) != 0 ? its : 0;
    if (work != 0) {
        if (!counter.on_device)
            counter.on_device.emplace(port.domain->protection.device(), detail::newer::EfaCounterAttributes{});
        counter.watcher.must_poll = true;
        port.device_tallies.push_back({Use(counter), work});
    }
    for (const auto& [flag, kind] : countable) {
        if ((flags & ~on_device & flag) != 0) port.tallies.push_back({Use(counter), kind});
    }
    port.counted |= flags;
    return 0;
}

int bind(fid* handle, fid* bound, std::uint64_t flags) noexcept {
    return guarded([&] {
        auto& port = from<Port>(handle);
        if (port.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(port.domain->lock);
        if (port.endpoint) return refuse(FI_EOPBADSTATE, "bind before fi_enable");
        const auto is_ours = [&](const Use<Domain>& domain) { return domain.get() == port.domain.get(); };
        if (auto* queue = as_ours<Queue>(bound, FI_CLASS_CQ); queue != nullptr && is_ours(queue->watcher.domain))
            return bind_queue(port, *queue, flags);
        if (auto* counter = as_ours<Counter>(bound, FI_CLASS_CNTR);
            counter != nullptr && is_ours(counter->watcher.domain))
            return bind_counter(port, *counter, flags);
        if (auto* vector = as_ours<Vector>(bound, FI_CLASS_AV);
            vector != nullptr && is_ours(vector->domain) && !port.peers) {
            port.peers = Use(*vector);
            return 0;
        }
        if (bound != nullptr && bound->fclass == FI_CLASS_EQ) return 0;  // There is nothing to tell it.
        return refuse(FI_EINVAL, "an endpoint takes queues, counters and one address vector, all of its own domain");
    });
}

int enable(Port& port) {
    if (port.endpoint) return 0;
    if (((port.caps & (FI_SEND | FI_READ | FI_WRITE)) != 0 && !port.transmit.queue) ||
        ((port.caps & FI_RECV) != 0 && !port.receive.queue)) {
        return refuse(FI_ENOCQ, "bind a completion queue for each direction before fi_enable");
    }
    if (!port.peers) return refuse(FI_ENOAV, "bind an address vector before fi_enable");
    const auto direct = [](const Port::Side& side) {
        return side.queue && side.queue->direct ? &side.queue->direct : nullptr;
    };
    const auto attach_counters = [&](ibv_qp* pair, bool takes_only_writes) {
        for (const auto& [counter, work] : port.device_tallies) {
            if (const std::uint32_t its = takes_only_writes ? work & EfaCounter::remote_writes : work)
                counter->on_device->attach(pair, its);
        }
    };
    const detail::EndpointParts parts{direct(port.transmit), direct(port.receive), attach_counters};
    const bool is_direct = parts.send_completions != nullptr || parts.receive_completions != nullptr;
    port.options.writes_take_receives |= is_direct;
    port.endpoint = detail::make_endpoint(port.peers->table, port.options, parts);
    if (is_direct) port.leave_to_program();
    try {
        for (const Port::Side* side : {&port.transmit, &port.receive}) {
            if (side->queue) side->queue->watcher.watch(port);
        }
        for (const Port::Tally& tally : port.tallies) {
            tally.counter->watcher.watch(port);
            tally.counter->sources.emplace_back(&port.endpoint, tally.kind);
        }
        for (const Port::DeviceTally& tally : port.device_tallies) tally.counter->watcher.watch(port);
    } catch (...) {
        port.detach();
        throw;
    }
    return 0;
}

bool set_default_flags(Port& port, bool transmits, std::uint64_t flags) noexcept {
    const bool reliable = port.domain->type == EndpointType::reliable;
    if ((flags & ~(transmits ? default_transmit_flags(reliable) : FI_COMPLETION)) != 0) return false;
    (transmits ? port.transmit : port.receive).flags = flags;
    return true;
}

int control(fid* handle, int command, void* argument) noexcept {
    return guarded([&] {
        auto& port = from<Port>(handle);
        if (port.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(port.domain->lock);
        if (command == FI_ENABLE) return enable(port);
        if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
        auto* flags = static_cast<std::uint64_t*>(argument);
        const std::uint64_t direction = flags != nullptr ? *flags & (FI_TRANSMIT | FI_RECV) : 0;
        if (direction != FI_TRANSMIT && direction != FI_RECV) return refuse(FI_EINVAL, "name FI_TRANSMIT or FI_RECV");
        if (command == FI_SETOPSFLAG) {
            return set_default_flags(port, direction == FI_TRANSMIT, *flags & ~direction) ? 0 : -FI_EBADFLAGS;
        }
        const Port::Side& side = direction == FI_TRANSMIT ? port.transmit : port.receive;
        *flags = side.flags | (side.queue && !side.selective ? FI_COMPLETION : 0);
        return 0;
    });
}

int get_name(fid* handle, void* buffer, std::size_t* size) noexcept {
    const auto& port = from<Port>(handle);
    if (port.origin.is_inherited()) return refuse_inherited();
    const std::lock_guard guard(port.domain->lock);
    const std::size_t room = std::exchange(*size, EndpointAddress::serialized_size);
    if (room < *size) return -FI_ETOOSMALL;
    if (!port.endpoint) return refuse(FI_EOPBADSTATE, "an endpoint gets its address from fi_enable");
    std::memcpy(buffer, port.endpoint.address().serialize().data(), *size);
    return 0;
}

constexpr Unsupported no;

fi_ops endpoint_basics = basic_operations<Port>(bind, control);
fi_ops_ep endpoint_operations{sizeof(fi_ops_ep), no, get_option, set_option, no, no, no, no};
fi_ops_cm connection_operations{sizeof(fi_ops_cm), no, get_name, no, no, no, no, no, no, no};
fi_ops_tagged tagged_operations{sizeof(fi_ops_tagged), no, no, no, no, no, no, no, no, no};
fi_ops_atomic atomic_operations{sizeof(fi_ops_atomic), no, no, no, no, no, no, no, no, no, no, no, no, no};
fi_ops_collective collective_operations{sizeof(fi_ops_collective), no, no, no, no, no, no, no, no, no, no, no};

}  // namespace

// What it has counted stays in its counters.
void Port::detach() noexcept {
    for (const Side* side : {&transmit, &receive}) {
        if (side->queue) side->queue->watcher.forget(*this);
    }
    for (const Tally& tally : tallies) {
        Counter& counter = *tally.counter;
        counter.watcher.forget(*this);
        if (std::erase(counter.sources, std::pair<const Endpoint*, OperationKind>(&endpoint, tally.kind)) == 0)
            continue;
        counter.offset.succeeded += endpoint.count(tally.kind).succeeded;
        counter.offset.failed += endpoint.count(tally.kind).failed;
    }
    for (const DeviceTally& tally : device_tallies) tally.counter->watcher.forget(*this);
    endpoint.close();
}

Port::~Port() {
    const std::lock_guard guard(domain->lock);
    detach();
}

int open_endpoint(fid_domain* handle, fi_info* info, fid_ep** result, void* context) noexcept {
    return guarded([&] {
        auto& domain = static_cast<Domain&>(*handle);
        if (domain.origin.is_inherited()) return refuse_inherited();
        const bool reliable = domain.type == EndpointType::reliable;
        const std::uint64_t possible = capabilities_of(domain.limits, domain.can_count);
        if (info == nullptr || info->ep_attr == nullptr || info->tx_attr == nullptr || info->rx_attr == nullptr ||
            info->ep_attr->type != (reliable ? FI_EP_RDM : FI_EP_DGRAM) || (info->caps & ~possible) != 0) {
            return refuse(FI_EINVAL, "this domain has no endpoint of that type and capabilities. Ask fi_getinfo");
        }
        if (info->tx_attr->size > domain.limits.max_depth || info->rx_attr->size > domain.limits.max_receive_depth) {
            return refuse(FI_EINVAL, "a queue is deeper than this domain allows. Ask fi_getinfo for that size");
        }
        auto port = std::make_unique<Port>(FI_CLASS_EP, endpoint_basics, context);
        port->domain = Use(domain);
        if (!set_default_flags(*port, true, info->tx_attr->op_flags) ||
            !set_default_flags(*port, false, info->rx_attr->op_flags)) {
            return refuse(FI_EBADFLAGS, "op_flags has a flag that this endpoint cannot honour");
        }
        static_cast<fid_ep&>(*port) = {port->fid,           &endpoint_operations,  &connection_operations,
                                       &message_operations, &memory_operations,    &tagged_operations,
                                       &atomic_operations,  &collective_operations};
        port->caps = info->caps != 0 ? with_implied(info->caps) : possible & ~FI_RMA_EVENT;
        port->prefix = reliable ? 0 : prefix_size;
        port->max_message = domain.limits.max_message;
        port->max_transfer = domain.limits.max_write;
        port->max_inject = domain.limits.max_inline;
        port->max_inject_write = domain.limits.max_write != 0 ? domain.limits.max_inline : 0;
        if (info->tx_attr->size != 0) port->options.send_depth = info->tx_attr->size;
        if (domain.limits.transport == Transport::dc_target)
            port->options.send_depth = std::max(port->options.send_depth, 2U);  // For a confirmation.
        if (info->rx_attr->size != 0) port->options.receive_depth = info->rx_attr->size;
        port->options.names_senders = (port->caps & FI_SOURCE) != 0;
        port->options.writes_take_receives = (port->caps & FI_REMOTE_WRITE) == 0;
        *result = port.release();
        return 0;
    });
}

}  // namespace anyverbs::provider
