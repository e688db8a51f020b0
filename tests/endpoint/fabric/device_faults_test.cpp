// Our provider on a device that fails. No call makes one do so, so these reach behind an endpoint for its verbs table.
#include <future>

#include "node.hpp"
#include "provider/objects.hpp"

namespace anyverbs::test {
namespace {

ibv_qp* pair_of(fid_ep* endpoint) { return static_cast<provider::Port*>(endpoint)->endpoint.raw(); }

TEST(DeviceFaults, AFailedPollIsOneEntryAndStopsNoOtherEndpoint) {
    OURS_ONLY("it reaches into the provider");
    Node node;
    fid_ep* sound = nullptr;
    node.open(fi_endpoint(node.domain, node.info.get(), &sound, nullptr), sound);
    must(fi_ep_bind(sound, &node.av->fid, 0) | fi_ep_bind(sound, &node.tx->fid, FI_TRANSMIT) |
         fi_ep_bind(sound, &node.rx->fid, FI_RECV) | fi_enable(sound));
    static ibv_cq* broken = nullptr;
    static decltype(ibv_context_ops::poll_cq) poll = nullptr;
    broken = pair_of(node.ep)->recv_cq;
    poll = std::exchange(broken->context->ops.poll_cq, [](ibv_cq* queue, int count, ibv_wc* into) {
        return queue == broken ? -EIO : poll(queue, count, into);
    });

    for (fid_cq* queue : {node.tx, node.rx}) {
        const Failure failure = next_failure(queue);
        EXPECT_TRUE(failure.err == FI_EIO && failure.op_context == nullptr) << failure.text;
        EXPECT_NE(failure.text.find("Close the endpoint"), std::string::npos) << failure.text;
    }
    EXPECT_TRUE(fi_cntr_readerr(node.sent) == 1 && fi_cntr_readerr(node.landed) == 1);
    Node peer;
    peer.expect();
    must(fi_send(sound, node.at(), 8, node.desc, node.meet(peer), node.fresh()));
    EXPECT_EQ(next(node.tx).op_context, &node.contexts.back());
    EXPECT_TRUE(stays_empty(node.rx));
}

TEST(DeviceFaults, ARefusedBatchWakesAReader) {
    OURS_ONLY("it reaches into the provider");
    Node node({.type = FI_EP_DGRAM, .wait = FI_WAIT_FD});
    const fi_addr_t self = node.meet(node);
    pair_of(node.ep)->context->ops.post_send = [](ibv_qp*, ibv_send_wr* chain, ibv_send_wr** refused) {
        *refused = chain;
        return EINVAL;
    };
    auto read = std::async(std::launch::async, [&] {
        Entry entry{};
        return fi_cq_sread(node.tx, &entry, 1, nullptr, static_cast<int>(2 * patience().count()));
    });
    must(node.send(self, 100, node.fresh(), FI_MORE));
    EXPECT_EQ(read.wait_for(a_while), std::future_status::timeout);
    must(node.send(self, 100, node.fresh(), 0));
    EXPECT_EQ(read.wait_for(patience()), std::future_status::ready);
    EXPECT_EQ(read.get(), -FI_EAVAIL);
    for (fi_context2& context : node.contexts) EXPECT_EQ(next_failure(node.tx).op_context, &context);
}

}  // namespace
}  // namespace anyverbs::test
