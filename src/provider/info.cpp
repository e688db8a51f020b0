// fi_getinfo: what each device offers, and whether that meets the caller's hints.
#include <algorithm>
#include <cstring>

#include "api/route.hpp"
#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

constexpr std::string_view reliable_suffix = "-rdm";
constexpr std::string_view datagram_suffix = "-dgrm";

constexpr std::uint64_t message_modifiers = FI_SEND | FI_RECV;
constexpr std::uint64_t memory_modifiers = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr std::uint64_t reach = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr std::uint64_t transmit_caps = FI_HMEM | FI_MSG | FI_RMA | FI_SEND | FI_READ | FI_WRITE;
constexpr std::uint64_t receive_caps =
    FI_HMEM | FI_RMA_EVENT | FI_MSG | FI_RMA | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_SOURCE;
constexpr int region_modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
// The top bit marks a provider's own protocol. Headers from 1.21 on have no name for it.
constexpr std::uint32_t dc_protocol = 1U << 31U | 1U;

// FI_MR_BASIC and FI_LOCAL_MR, the older way to offer region_modes. Later headers warn of their names.
constexpr int basic_regions = 1;
constexpr std::uint64_t local_regions = 1ULL << 55U;

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

// The hints, with zeros for the parts that are missing.
struct Hints {
    explicit Hints(const fi_info* given) : info(given != nullptr ? *given : fi_info{.mode = ~0ULL}) {
        if (info.tx_attr != nullptr) transmit = *info.tx_attr;
        if (info.rx_attr != nullptr) receive = *info.rx_attr;
        if (info.ep_attr != nullptr) endpoint = *info.ep_attr;
        if (info.domain_attr != nullptr) domain = *info.domain_attr;
        if (info.fabric_attr != nullptr) fabric = *info.fabric_attr;
    }

    fi_info info;
    fi_tx_attr transmit{};
    fi_rx_attr receive{};
    fi_ep_attr endpoint{};
    fi_domain_attr domain{.mr_mode = region_modes | FI_MR_HMEM};
    fi_fabric_attr fabric{};
};

constexpr bool within(std::uint64_t bits, std::uint64_t allowed) { return (bits & ~allowed) == 0; }

bool is_named(const char* wanted, std::string_view name) { return wanted == nullptr || wanted == name; }

void* duplicate(const void* bytes, std::size_t size) {
    void* copy = std::malloc(size);
    if (copy == nullptr) throw std::bad_alloc();
    return std::memcpy(copy, bytes, size);
}

char* duplicate(const std::string& text) { return static_cast<char*>(duplicate(text.c_str(), text.size() + 1)); }

// The most that a device can do for a type, apart from the modes.
Info describe(const Device& device, const std::string& name, const EndpointLimits& limits) {
    Info info(core.duplicate_info(nullptr), core.free_info);  // Only libfabric knows how large these structs now are.
    if (!info) throw std::bad_alloc();
    const bool reliable = limits.transport != Transport::ud;
    const ibv_device_attr most = device.attributes().orig_attr;
    info->caps = capabilities_of(limits, detail::efa_can_count(device));
    info->addr_format = limits.transport == Transport::srd ? FI_ADDR_EFA : FI_FORMAT_UNSPEC;
    info->fabric_attr->name = duplicate(fabric_name);

    info->tx_attr->inject_size = limits.max_inline;
    info->tx_attr->size = limits.max_depth;
    info->rx_attr->size = limits.max_receive_depth;
    info->tx_attr->iov_limit = EndpointLimits::max_pieces;
    info->rx_attr->iov_limit = limits.max_receive_pieces;
    info->tx_attr->rma_iov_limit = (info->caps & FI_RMA) != 0 ? 1 : 0;

    fi_ep_attr& endpoint = *info->ep_attr;
    endpoint.type = reliable ? FI_EP_RDM : FI_EP_DGRAM;
    endpoint.protocol = !reliable                            ? std::uint32_t{FI_PROTO_IB_UD}
                        : limits.transport == Transport::srd ? std::uint32_t{FI_PROTO_EFA}
                                                             : dc_protocol;
    endpoint.protocol_version = 1;
    endpoint.msg_prefix_size = reliable ? 0 : prefix_size;
    endpoint.tx_ctx_cnt = endpoint.rx_ctx_cnt = 1;

    fi_domain_attr& domain = *info->domain_attr;
    domain.name = duplicate(name);
    domain.resource_mgmt = reliable ? FI_RM_ENABLED : FI_RM_DISABLED;
    domain.mr_mode = region_modes;
    domain.mr_key_size = domain.cq_data_size = sizeof(std::uint32_t);
    // An endpoint has a queue pair, one for writes, and on DC an initiator. Queues and counters take none.
    const int pairs = 1 + (limits.max_write != 0 ? 1 : 0) + (limits.transport == Transport::dc_target ? 1 : 0);
    domain.ep_cnt = std::min(most.max_cq, most.max_qp / pairs);
    domain.tx_ctx_cnt = domain.rx_ctx_cnt = domain.ep_cnt;
    domain.cq_cnt = domain.cntr_cnt = most.max_cq;
    domain.max_ep_tx_ctx = domain.max_ep_rx_ctx = domain.mr_iov_limit = 1;
    domain.caps = reach;
    domain.max_err_data = max_error_text;
    domain.mr_cnt = most.max_mr;
    return info;
}

bool meets(const fi_info& ours, const fi_tx_attr& hint) {
    const fi_tx_attr& most = *ours.tx_attr;
    return within(hint.caps, ours.caps) && hint.msg_order == 0 && hint.comp_order == 0 &&
           within(hint.op_flags, default_transmit_flags(ours.ep_attr->type == FI_EP_RDM)) &&
           hint.inject_size <= most.inject_size && hint.size <= most.size && hint.iov_limit <= most.iov_limit &&
           hint.rma_iov_limit <= most.rma_iov_limit;
}

bool meets(const fi_info& ours, const fi_rx_attr& hint) {
    return within(hint.caps, ours.caps) && within(hint.op_flags, FI_COMPLETION) && hint.msg_order == 0 &&
           hint.comp_order == 0 && hint.size <= ours.rx_attr->size && hint.iov_limit <= ours.rx_attr->iov_limit;
}

bool meets(const fi_info& ours, const fi_ep_attr& hint) {
    const fi_ep_attr& most = *ours.ep_attr;
    return (hint.protocol == FI_PROTO_UNSPEC || hint.protocol == most.protocol) &&
           hint.protocol_version <= most.protocol_version && hint.max_msg_size <= most.max_msg_size &&
           (hint.max_order_raw_size | hint.max_order_war_size | hint.max_order_waw_size | hint.auth_key_size) == 0 &&
           hint.tx_ctx_cnt <= 1 && hint.rx_ctx_cnt <= 1;
}

bool meets(const fi_info& ours, const fi_domain_attr& hint) {
    const fi_domain_attr& most = *ours.domain_attr;
    return (hint.resource_mgmt != FI_RM_ENABLED || most.resource_mgmt == FI_RM_ENABLED) &&
           within(hint.caps, most.caps) && hint.cq_data_size <= most.cq_data_size && hint.cq_cnt <= most.cq_cnt &&
           hint.ep_cnt <= most.ep_cnt && hint.tx_ctx_cnt <= most.tx_ctx_cnt && hint.rx_ctx_cnt <= most.rx_ctx_cnt &&
           hint.max_ep_tx_ctx <= 1 && hint.max_ep_rx_ctx <= 1 && hint.mr_iov_limit <= 1 &&
           (hint.max_ep_stx_ctx | hint.max_ep_srx_ctx | hint.auth_key_size) == 0 && hint.cntr_cnt <= most.cntr_cnt &&
           hint.mr_cnt <= most.mr_cnt && (hint.mr_key_size == 0 || hint.mr_key_size >= most.mr_key_size);
}

// False if the caller does not offer the modes that we need.
bool agree_on_modes(fi_info& ours, const Hints& hints) {
    std::uint64_t offered = hints.info.mode;
    if (hints.transmit.mode != 0) offered &= hints.transmit.mode;
    if (hints.receive.mode != 0) offered &= hints.receive.mode;
    // Our 16 bytes fit either context, and ofi_rxd offers only the smaller.
    const bool is_datagram = ours.ep_attr->type == FI_EP_DGRAM;
    ours.mode = !is_datagram ? FI_CONTEXT2 : FI_MSG_PREFIX | ((offered & FI_CONTEXT2) != 0 ? FI_CONTEXT2 : FI_CONTEXT);
    ours.tx_attr->mode = ours.rx_attr->mode = ours.mode;
    if (!within(ours.mode, offered)) return false;
    if ((ours.caps & FI_HMEM) != 0) ours.domain_attr->mr_mode |= FI_MR_HMEM;
    if (hints.domain.mr_mode != basic_regions) return within(ours.domain_attr->mr_mode, hints.domain.mr_mode);
    if ((ours.caps & FI_HMEM) != 0) return false;
    ours.domain_attr->mr_mode = basic_regions;
    ours.mode |= local_regions;
    return (hints.info.mode & local_regions) != 0;
}

bool agree_on_addresses(fi_info& ours, const fi_info& hint, const Device& device, Transport transport) {
    if (hint.addr_format != FI_FORMAT_UNSPEC && hint.addr_format != ours.addr_format) return false;
    if (hint.src_addr != nullptr) {
        const Gid gid = EndpointAddress::parse({hint.src_addr, hint.src_addrlen}).gid;
        if (std::ranges::count(device.gids(), gid, &GidEntry::gid) == 0) return false;
        ours.src_addr = duplicate(hint.src_addr, ours.src_addrlen = hint.src_addrlen);
    } else {
        // An endpoint gets its numbers when it is enabled.
        const detail::LocalEnd local(device, {});
        const auto port = EndpointAddress{transport, local.source.gid, local.port.lid}.serialize();
        ours.src_addr = duplicate(port.data(), ours.src_addrlen = port.size());
    }
    if (hint.dest_addr != nullptr) {
        if (EndpointAddress::parse({hint.dest_addr, hint.dest_addrlen}).transport != transport) return false;
        ours.dest_addr = duplicate(hint.dest_addr, ours.dest_addrlen = hint.dest_addrlen);
    }
    return true;
}

// Cuts an offer down to what was asked for. False if it is not enough.
bool fit(fi_info& ours, const Hints& hints, const EndpointLimits& limits) {
    if (!within(hints.info.caps, ours.caps)) return false;
    if (const std::uint64_t asked = hints.info.caps; asked != 0) {
        const std::uint64_t primary = (asked & (FI_MSG | FI_RMA)) != 0 ? 0 : ours.caps & (FI_MSG | FI_RMA);
        ours.caps = with_implied(asked | primary | reach | ((hints.transmit.caps | hints.receive.caps) & FI_SOURCE));
    } else {
        // The first changes what counters count.
        ours.caps &= ~(FI_RMA_EVENT | ((hints.domain.mr_mode & FI_MR_HMEM) != 0 ? 0 : FI_HMEM));
    }
    ours.ep_attr->max_msg_size = (ours.caps & FI_RMA) != 0 ? limits.max_write : limits.max_message;
    if (!meets(ours, hints.transmit) || !meets(ours, hints.receive) || !meets(ours, hints.endpoint) ||
        !meets(ours, hints.domain) || !agree_on_modes(ours, hints)) {
        return false;
    }

    ours.tx_attr->caps = ours.caps & transmit_caps;
    ours.rx_attr->caps = ours.caps & receive_caps;
    ours.tx_attr->op_flags = hints.transmit.op_flags;
    ours.rx_attr->op_flags = hints.receive.op_flags;
    const auto chosen = [](auto hint, auto otherwise) { return hint != decltype(hint){} ? hint : otherwise; };
    ours.tx_attr->size = chosen(hints.transmit.size, ours.tx_attr->size);
    ours.rx_attr->size = chosen(hints.receive.size, ours.rx_attr->size);
    fi_domain_attr& domain = *ours.domain_attr;
    domain.threading = chosen(hints.domain.threading, FI_THREAD_SAFE);
    domain.control_progress = chosen(hints.domain.control_progress, FI_PROGRESS_AUTO);
    domain.data_progress = chosen(hints.domain.data_progress, FI_PROGRESS_AUTO);
    domain.resource_mgmt = chosen(hints.domain.resource_mgmt, domain.resource_mgmt);
    domain.av_type = chosen(hints.domain.av_type, FI_AV_TABLE);
    return true;
}

Info offer(const std::string& device_name, EndpointType type, const Hints& hints) {
    const bool reliable = type == EndpointType::reliable;
    const std::string name = device_name + std::string(reliable ? reliable_suffix : datagram_suffix);
    const fi_ep_type wanted = hints.endpoint.type;
    if (is_named(hints.domain.name, name) &&
        (wanted == FI_EP_UNSPEC || wanted == (reliable ? FI_EP_RDM : FI_EP_DGRAM))) {
        try {
            const Device device = Device::open(device_name);
            const EndpointLimits limits = endpoint_limits(device, type);
            Info info = describe(device, name, limits);
            // iWARP has no UD.
            if (device.info().transport_type != IBV_TRANSPORT_IWARP && device.port().state == IBV_PORT_ACTIVE &&
                fit(*info, hints, limits) && agree_on_addresses(*info, hints.info, device, limits.transport)) {
                return info;
            }
        } catch (const Error&) {  // Another device or type may do.
            refuse_exception();
        }
    }
    return {nullptr, core.free_info};
}

}  // namespace

std::uint64_t capabilities_of(const EndpointLimits& limits, bool can_count) noexcept {
    const bool has_rma = limits.max_read != 0 && limits.max_write != 0;
    return with_implied(FI_MSG | FI_HMEM | FI_SOURCE | reach | (has_rma ? FI_RMA : 0) |
                        (has_rma && can_count ? FI_RMA_EVENT : 0));
}

std::uint64_t with_implied(std::uint64_t caps) noexcept {
    if ((caps & FI_MSG) != 0 && (caps & message_modifiers) == 0) caps |= message_modifiers;
    if ((caps & FI_RMA) != 0 && (caps & memory_modifiers) == 0) caps |= memory_modifiers;
    return caps;
}

std::pair<std::string, EndpointType> parse_domain_name(const char* name) {
    const std::string text = name != nullptr ? name : "";
    if (!text.ends_with(reliable_suffix) && !text.ends_with(datagram_suffix)) {
        throw Error("fi_domain", EINVAL, "there is no domain '" + text + "'. Take its name from fi_getinfo");
    }
    return {text.substr(0, text.rfind('-')),
            text.ends_with(reliable_suffix) ? EndpointType::reliable : EndpointType::datagram};
}

int get_info(std::uint32_t version, const char* node, const char* service, std::uint64_t /*flags*/,
             const fi_info* hints, fi_info** result) noexcept {
    // Endpoints have no host or service names, and before 1.5 there was no way to state our modes.
    if (node != nullptr || service != nullptr || version < FI_VERSION(1, 5)) return -FI_ENODATA;
    const int status = guarded([&] {
        const Hints wanted(hints);
        if (!is_named(wanted.fabric.name, fabric_name)) return -FI_ENODATA;
        Info first(nullptr, core.free_info);
        fi_info* last = nullptr;
        for (const EndpointType type : {EndpointType::reliable, EndpointType::datagram}) {
            for (const DeviceInfo& device : devices()) {
                fi_info* info = offer(device.name, type, wanted).release();
                if (info == nullptr) continue;
                if (last != nullptr) last->next = info;
                if (last == nullptr) first.reset(info);
                last = info;
            }
        }
        *result = first.release();
        return last != nullptr ? 0 : -FI_ENODATA;
    });
    return status == 0 || status == -FI_ENOMEM ? status : -FI_ENODATA;
}

}  // namespace anyverbs::provider
