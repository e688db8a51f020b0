// The tables that fi_open_ops gives on libfabric's own efa provider, with the layouts of its fi_ext_efa.h.
#include <cstring>

#include "anyverbs/vendors/efa.hpp"
#include "api/endpoint/queues.hpp"
#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

namespace newer = detail::newer;

// struct fi_efa_wq_attr
struct WorkRing {
    std::byte* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
    std::uint32_t* doorbell;
    std::uint32_t max_batch;
};

// struct fi_efa_cq_attr
struct CompletionRing {
    std::byte* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
};

// struct fi_efa_cq_init_attr
struct QueuePlace {
    std::uint64_t flags;  // 1 for a dma-buf.
    newer::EfaRingPlace place;
};

const Use<Domain>& domain_of(const Queue& queue) { return queue.watcher.domain; }
template <class Ours>
const Use<Domain>& domain_of(const Ours& object) {
    return object.domain;
}

// Runs the action on one of our objects, with the lock of its domain.
template <class Ours, class Handle, class Action>
int with(Handle* handle, std::size_t kind, const Action& action) noexcept {
    return guarded([&]() -> int {
        Ours* object = handle != nullptr ? as_ours<Ours>(&handle->fid, kind) : nullptr;
        if (object == nullptr) return refuse(FI_EINVAL, "that is not an object of this provider, or of the right kind");
        if (object->origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(domain_of(*object)->lock);
        return action(*object);
    });
}

int refuse_disabled() noexcept { return refuse(FI_EOPBADSTATE, "call fi_enable first"); }

// Events that are under way would be taken for the program's own.
bool is_idle(const Port& port) {
    const auto& node = detail::node_of<detail::EndpointNode>(port.endpoint);
    return port.is_direct || (node.sends_under_way == 0 && node.receives_under_way == 0);
}

int refuse_busy() noexcept { return refuse(FI_EBUSY, "ask for the rings before anything is posted through libfabric"); }

int query_address(fid_ep* handle, fi_addr_t place, std::uint16_t* handle_number, std::uint16_t* queue_pair,
                  std::uint32_t* key) noexcept {
    return with<Port>(handle, FI_CLASS_EP, [&](const Port& port) {
        if (!port.peers) return refuse(FI_ENOAV, "bind an address vector first");
        const auto& entry = detail::node_of<detail::PeersNode>(port.peers->table).at("query_addr", place);
        *handle_number = efa::handle_number(detail::borrowed(entry.handle));
        *queue_pair = static_cast<std::uint16_t>(entry.number);
        *key = entry.key;
        return 0;
    });
}

int query_work_rings(fid_ep* handle, WorkRing* sends, WorkRing* receives) noexcept {
    return with<Port>(handle, FI_CLASS_EP, [&](Port& port) {
        if (!port.endpoint) return refuse_disabled();
        if (!is_idle(port)) return refuse_busy();
        const auto shown = [](const newer::EfaWorkRing& ring) {
            return WorkRing{ring.buffer, ring.entry_size, ring.num_entries, ring.doorbell, ring.max_batch};
        };
        const detail::EfaWorkRings rings = detail::efa_work_rings(port.endpoint.raw());
        *sends = shown(rings.sends);
        *receives = shown(rings.receives);
        port.leave_to_program();
        return 0;
    });
}

// An ordinary queue has no ring of its own, but its endpoint has.
int query_completion_ring(fid_cq* handle, CompletionRing* result) noexcept {
    return with<Queue>(handle, FI_CLASS_CQ, [&](Queue& queue) {
        Port* port = queue.watcher.ports().size() == 1 ? queue.watcher.ports().front() : nullptr;
        if (!queue.direct) {
            const auto is_apart = [&](const Port::Side& side) {
                return side.queue && side.queue.get() != &queue && !side.queue->direct;
            };
            if (port == nullptr || is_apart(port->transmit) || is_apart(port->receive)) {
                return refuse(FI_EOPNOTSUPP,
                              "a queue from fi_cq_open has a ring only if it is the one queue of one enabled endpoint. "
                              "Use cq_open_ext");
            }
            if (!is_idle(*port)) return refuse_busy();
            port->leave_to_program();
        }
        const newer::EfaCompletionRing ring = detail::efa_completion_ring(
            (queue.direct ? queue.direct : detail::node_of<detail::EndpointNode>(port->endpoint).completions).raw());
        *result = {ring.buffer, ring.entry_size, ring.num_entries};
        return 0;
    });
}

// Opens an ordinary object, and closes it again unless `extend` succeeds.
template <class Ours, class Handle, class Extend>
int open_extended(int status, Handle** result, const Extend& extend) noexcept {
    if (status != 0) return status;
    std::unique_ptr<Ours> object(static_cast<Ours*>(std::exchange(*result, nullptr)));
    return guarded([&] {
        extend(*object, object->watcher.domain->protection.device());
        *result = object.release();
        return 0;
    });
}

int open_direct_queue(fid_domain* domain, fi_cq_attr* attributes, const QueuePlace* where, fid_cq** result,
                      void* context) noexcept {
    if (attributes == nullptr || where == nullptr || where->flags > 1 || attributes->size > INT32_MAX)
        return refuse(FI_EINVAL,
                      "cq_open_ext needs both attributes, a size below 2^31, and no flag but that for a dma-buf");
    if (attributes->wait_obj != FI_WAIT_NONE) return refuse(FI_ENOSYS, "a queue from cq_open_ext has FI_WAIT_NONE");
    return open_extended<Queue>(
        open_queue(domain, attributes, result, context), result, [&](Queue& queue, const Device& device) {
            constexpr std::uint32_t usual_size = 1024;
            newer::EfaRingPlace place = where->place;
            place.reserved = 0;  // It is padding in the caller's struct.
            queue.direct = detail::efa_direct_queue(device, attributes->size != 0 ? attributes->size : usual_size,
                                                    where->flags != 0 ? &place : nullptr);
        });
}

int open_device_counter(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** result, void* context,
                        const newer::EfaCounterAttributes* where) noexcept {
    if (where == nullptr) return refuse(FI_EINVAL, "cntr_open_ext needs its own attributes");
    return open_extended<Counter>(open_counter(domain, attributes, result, context), result,
                                  [&](Counter& counter, const Device& device) {
                                      counter.on_device.emplace(device, *where);
                                      counter.is_all_on_device = counter.watcher.must_poll = true;
                                  });
}

std::uint64_t local_key_of(fid_mr* region) noexcept { return static_cast<Region*>(region)->memory.raw()->lkey; }

int query_region(fid_mr* handle, void* result) noexcept {
    return with<Region>(handle, FI_CLASS_MR, [&](const Region& region) {
        const auto found = detail::efa_region_attributes(region.memory).interconnects;
        std::memcpy(result, found.data(), sizeof found);
        return 0;
    });
}

// struct fi_efa_ops_gda
struct {
    decltype(&query_address) query_addr = query_address;
    decltype(&query_work_rings) query_qp_wqs = query_work_rings;
    decltype(&query_completion_ring) query_cq = query_completion_ring;
    decltype(&open_direct_queue) cq_open_ext = open_direct_queue;
    decltype(&local_key_of) get_mr_lkey = local_key_of;
    decltype(&open_device_counter) cntr_open_ext = open_device_counter;
} gda_table;

// struct fi_efa_ops_domain
struct {
    decltype(&query_region) query_mr = query_region;
} domain_table;

}  // namespace

int open_efa_table(fid* handle, const char* name, std::uint64_t /*flags*/, void** table, void* /*context*/) noexcept {
    const std::string_view wanted = name != nullptr ? name : "";
    const bool is_gda = wanted == "efa gda ops";
    if (!is_gda && wanted != "efa domain ops")
        return refuse(FI_EINVAL, "the tables are FI_EFA_DOMAIN_OPS and FI_EFA_GDA_OPS");
    if (from<Domain>(handle).limits.transport != Transport::srd)
        return refuse(FI_EOPNOTSUPP,
                      "these tables describe an EFA card's own rings and memory. On ConnectX, use anyverbs::triggered");
    *table = is_gda ? static_cast<void*>(&gda_table) : &domain_table;
    return 0;
}

}  // namespace anyverbs::provider
