#include "anyverbs/verbs/queue_pair.hpp"
#include "api/node.hpp"

namespace anyverbs {

using namespace detail;

SharedReceiveQueue::SharedReceiveQueue(const ProtectionDomain& domain, const SharedReceiveQueueOptions& options) {
    constexpr const char* call = "ibv_create_srq";
    auto node = std::make_shared<SharedReceivesNode>(share<DomainNode>(domain));
    const DeviceNode& device = *node->device;
    if (device.limits.max_srq == 0) fail(call, EOPNOTSUPP, "{} has no shared receive queues", device.info.name);
    check_limit(call, "depth", options.depth, device.limits.max_srq_wr, device.info.name);
    check_limit(call, "pieces", options.pieces, device.limits.max_srq_sge, device.info.name);
    if ((options.xrc_domain == nullptr) != (options.completions == nullptr)) {
        fail(call, EINVAL, "xrc_domain and completions go together: give both for XRC, and otherwise neither");
    }

    const ibv_srq_attr size{.max_wr = options.depth, .max_sge = options.pieces};
    if (options.xrc_domain == nullptr) {
        ibv_srq_init_attr attributes{.attr = size};
        node->own(call, verbs().ibv_create_srq(domain.raw(), &attributes), verbs().ibv_destroy_srq);
        node->depth = attributes.attr.max_wr;
    } else {
        ibv_srq_init_attr_ex attributes{
            .attr = size,
            .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
            .srq_type = IBV_SRQT_XRC,
            .pd = domain.raw(),
            .xrcd = depend<XrcDomainNode>(*node, *options.xrc_domain),
            .cq = depend<CompletionsNode>(*node, *options.completions)};
        const verbs_context* extended = verbs_get_ctx_op(device.raw, create_srq_ex);
        if (extended == nullptr) fail(call, EOPNOTSUPP, "{} has no XRC", device.info.name);
        node->own("ibv_create_srq_ex", extended->create_srq_ex(device.raw, &attributes), verbs().ibv_destroy_srq);
        node->depth = attributes.attr.max_wr;
    }
    give(*this, node);
}

void SharedReceiveQueue::arm(std::uint32_t limit) {
    ibv_srq_attr change{.srq_limit = limit};
    check("ibv_modify_srq", verbs().ibv_modify_srq(node_of<SharedReceivesNode>(*this).raw, &change, IBV_SRQ_LIMIT));
}

ibv_srq_attr SharedReceiveQueue::attributes() const {
    ibv_srq_attr result{};
    check("ibv_query_srq", verbs().ibv_query_srq(node_of<SharedReceivesNode>(*this).raw, &result));
    result.max_wr = node_of<SharedReceivesNode>(*this).depth;  // ConnectX counts a reserve that cannot be posted to.
    return result;
}

std::uint32_t SharedReceiveQueue::number() const {
    std::uint32_t result = 0;
    check("ibv_get_srq_num", ibv_get_srq_num(node_of<SharedReceivesNode>(*this).raw, &result));
    return result;
}

}  // namespace anyverbs
