#include "anyverbs/vendors/efa.hpp"

#include "api/creation.hpp"
#include "api/efa_direct.hpp"
#include "api/newer.hpp"

namespace anyverbs {

using namespace detail;

namespace {

std::optional<efadv_device_attr> ask(const DeviceNode& device) {
    constexpr std::uint32_t amazon = 0x1d0f;
    if (device.limits.vendor_id != amazon) return std::nullopt;  // To ask would be a refusal, which is explained.
    efadv_device_attr answer{};
    if (verbs().has(Library::efa) && verbs().efadv_query_device(device.raw, &answer, sizeof answer) == 0) return answer;
    take_cause();
    return std::nullopt;
}

std::optional<efa::Capabilities> query(const DeviceNode& device) {
    const std::optional<efadv_device_attr> asked = ask(device);
    if (!asked) return std::nullopt;
    const efadv_device_attr& answer = *asked;
    const auto can = [&](std::uint32_t bit) { return (answer.device_caps & bit) != 0; };
    return efa::Capabilities{.max_send_depth = answer.max_sq_wr,
                             .max_receive_depth = answer.max_rq_wr,
                             .max_send_pieces = answer.max_sq_sge,
                             .max_receive_pieces = answer.max_rq_sge,
                             .max_inline_size = answer.inline_buf_size,
                             .max_rdma_size = answer.max_rdma_size,
                             .read = can(EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
                             .write = can(newer::efa_can_write),
                             .rnr_retry = can(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY),
                             .unsolicited_writes = can(newer::efa_can_write_unsolicited)};
}

efa::Capabilities require_efa(const char* call, const DeviceNode& device, const char* feature) {
    if (const auto capabilities = query(device)) return *capabilities;
    fail(call, EOPNOTSUPP, "{} has no {}: that needs an EFA device{}. {}", device.info.name, feature,
         verbs().has(Library::efa) ? "" : " and libefa", remedy_for_kind(device));
}

}  // namespace

bool detail::efa_can_count(const Device& device) {
    const std::optional<efadv_device_attr> answer = ask(node_of<DeviceNode>(device));
    return answer && (answer->device_caps & newer::efa_can_count) != 0;
}

// EFA's max_qp_wr is the smaller of its two limits.
std::uint32_t detail::deepest_receive_queue(const DeviceNode& device) {
    const std::optional<efadv_device_attr> answer = ask(device);
    return answer ? answer->max_rq_wr : device.limits.max_qp_wr;
}

void detail::create_srd_queue_pair(QueuePairNode& node, ibv_qp_init_attr_ex& attributes) {
    constexpr const char* call = "efadv_create_qp_ex";
    const std::string& name = node.device->info.name;
    const efa::Capabilities can = require_efa(call, *node.device, "SRD transport");
    check_limit(call, "inline_size", node.options.inline_size, can.max_inline_size, name);
    if (attributes.srq != nullptr) fail(call, EINVAL, "SRD cannot have shared_receives");
    if (node.options.unsolicited_writes && !can.unsolicited_writes) {
        fail(call, EOPNOTSUPP, "{} has no unsolicited writes", name);
    }

    node.operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    if (can.read) node.operations |= IBV_QP_EX_WITH_RDMA_READ;
    if (can.write) node.operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attributes.send_ops_flags = node.operations;

    newer::EfaQueuePairAttributes extra{.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
                                        .service_level = node.options.path.service_level};
    if (node.options.unsolicited_writes) extra.flags = newer::EfaQueuePairAttributes::unsolicited_write_receive;
    node.own(call,
             verbs().efadv_create_qp_ex(node.device->raw, &attributes, reinterpret_cast<efadv_qp_init_attr*>(&extra),
                                        sizeof extra),
             verbs().ibv_destroy_qp);
    node.builders = check("ibv_qp_to_qp_ex", verbs().ibv_qp_to_qp_ex(node.raw));
}

namespace efa {

bool is_supported(const Device& device) { return query(node_of<DeviceNode>(device)).has_value(); }

Capabilities capabilities(const Device& device) {
    return require_efa("efadv_query_device", node_of<DeviceNode>(device), "EFA capabilities");
}

std::uint16_t handle_number(const AddressHandle& handle) {
    if (!handle) fail_closed("AddressHandle");
    efadv_ah_attr answer{};
    if (const int error = verbs(Library::efa).efadv_query_ah(handle.raw(), &answer, sizeof answer)) {
        refused("efadv_query_ah", error, "the handle is not of an EFA device");
    }
    return answer.ahn;
}

}  // namespace efa
}  // namespace anyverbs
