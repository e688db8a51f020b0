// Messages, reads and writes through libfabric.
#include "node.hpp"

namespace anyverbs::test {
namespace {

TEST(Messages, CarryDataAndTheirSource) {
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_DGRAM}) {
        auto [a, b] = Pair({.type = type});
        Node stranger({.type = type});
        const std::size_t prefix = a.info->ep_attr->msg_prefix_size;
        b.expect(2);
        fill(a.bytes(prefix, 100), 1);
        must(fi_senddata(a.ep, a.at(), prefix + 100, a.desc, 0xfeedbeef, 0, a.fresh()));
        const Entry sent = next(a.tx);
        EXPECT_TRUE(sent.op_context == &a.contexts[0] && sent.flags == (FI_MSG | FI_SEND)) << sent.flags;
        Entry got = next(b.rx);
        EXPECT_TRUE(got.op_context == &b.contexts[0] && got.data == 0xfeedbeef && holds(b.bytes(prefix, 100), 1));
        EXPECT_EQ(got.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
        EXPECT_EQ(got.len, prefix + 100);
        EXPECT_EQ(got.source, 0U);

        const iovec halves[] = {{stranger.at(), prefix + 50}, {stranger.at(1000), 50}};
        void* descriptors[] = {stranger.desc, stranger.desc};
        must(fi_sendv(stranger.ep, halves, descriptors, 2, stranger.meet(b), stranger.fresh()));
        got = next(b.rx);
        EXPECT_TRUE(got.len == prefix + 100 && got.flags == (FI_MSG | FI_RECV) && got.source == FI_ADDR_NOTAVAIL);
    }
}

TEST(Messages, WaitForAReceiveAndHoldUpNoOther) {
    auto [a, slow] = Pair();
    Node ready;
    ready.expect();
    must(a.send(0, 100, a.fresh(), 0));
    must(a.send(a.meet(ready), 100, a.fresh(), 0));
    EXPECT_EQ(next(a.tx).op_context, &a.contexts[1]);
    EXPECT_TRUE(stays_empty(a.tx));
    slow.expect();
    EXPECT_EQ(next(a.tx).op_context, &a.contexts[0]);
}

TEST(Messages, FailWhenRetriesRunOut) {
    auto [a, b] = Pair({.rnr_retries = 3});
    must(a.send(0, 100, a.fresh(), 0));
    const Failure failure = next_failure(a.tx);
    EXPECT_TRUE(failure.err == FI_ENORX && failure.op_context == &a.contexts[0]) << failure.err;
    EXPECT_EQ(failure.flags, FI_MSG | FI_SEND);
    EXPECT_TRUE(!is_efa(a) || failure.prov_errno == 10);
    std::array<char, 128> peer{};
    std::size_t size = peer.size();
    fi_av_straddr(a.av, b.name().data(), peer.data(), &size);
    EXPECT_NE(failure.text.find(peer.data()), std::string::npos) << failure.text;

    must(fi_inject(a.ep, "silent", 6, 0));
    EXPECT_EQ(next_failure(a.tx).op_context, nullptr);
    EXPECT_EQ(fi_cntr_readerr(a.sent), 2U);
    b.expect();
    must(a.send(0, 100, a.fresh(), 0));
    EXPECT_EQ(next(a.tx).op_context, &a.contexts[1]);
}

TEST(Messages, ThatAreTooLongFailAtBothEnds) {
    auto [a, b] = Pair();
    b.expect();
    must(a.send(0, 300, a.fresh(), 0));
    EXPECT_EQ(next_failure(a.tx).err, FI_EMSGSIZE);
    const Failure failure = next_failure(b.rx);
    EXPECT_TRUE(failure.err == FI_EMSGSIZE && failure.op_context == &b.contexts[0]) << failure.err;
}

TEST(Messages, InjectedMoveCountersButNotTheQueue) {
    auto [a, b] = Pair();
    b.expect(2);
    must(fi_inject(a.ep, std::string(32, 'x').data(), 32, 0));
    must(fi_injectdata(a.ep, "", 0, 5, 0));
    wait_until([sent = a.sent, landed = b.landed] { return fi_cntr_read(sent) == 2 && fi_cntr_read(landed) == 2; });
    EXPECT_TRUE(stays_empty(a.tx));
    EXPECT_EQ(next(b.rx).len + next(b.rx).len, 32U);  // Reading the counter has lost no entry.
    EXPECT_TRUE(fi_cntr_set(a.sent, 10) == 0 && fi_cntr_add(a.sent, 5) == 0 && fi_cntr_read(a.sent) == 15);
}

TEST(Messages, WithMoreWaitForTheClosingCall) {
    auto [a, b] = Pair();
    b.expect(3);
    for (int i = 0; i < 2; ++i) must(a.send(0, 100, a.fresh(), FI_MORE));
    EXPECT_TRUE(stays_empty(b.rx));
    must(a.send(0, 100, a.fresh(), 0));
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(next(b.rx).len == 100 && next(a.tx).op_context != nullptr);
}

TEST(Messages, FillTheQueue) {
    auto [a, b] = Pair({.change = [](fi_info& hints) { hints.tx_attr->size = 128; }});
    std::size_t count = 0;
    ssize_t status = 0;
    while (count <= 4096 && (status = a.send(0, 8, a.fresh(), 0)) == 0) ++count;
    EXPECT_EQ(status, -FI_EAGAIN);
    EXPECT_EQ(count, a.info->tx_attr->size);
    b.expect(128);
    wait_until([&sent = a.sent] { return fi_cntr_read(sent) == 128; });
    for (int i = 0; i < 128; ++i) next(a.tx);
}

TEST(Contexts, HoldSixteenBytesAndOnlyWhenLent) {
    auto [a, b] = Pair({.bind_flags = FI_SELECTIVE_COMPLETION});
    std::array<std::uint64_t, 24> words{};
    words.fill(0x5555);
    auto expected = words;
    b.expect();
    must(a.send(0, 100, &words[8], 0));
    next(b.rx);
    EXPECT_TRUE(stays_empty(a.tx) && words == expected);

    fill(b.bytes(1000, 100), 2);
    const iovec into{a.at(), 100};
    const fi_rma_iov from{b.address(1000), 100, fi_mr_key(b.mr)};
    const fi_msg_rma message{&into, &a.desc, 1, 0, &from, 1, &words[8], 0};
    must(fi_readmsg(a.ep, &message, FI_COMPLETION));
    expected[8] = FI_RMA | FI_READ;
    expected[9] = 0;
    EXPECT_EQ(words, expected);
    const Entry read = next(a.tx);
    EXPECT_TRUE(read.op_context == &words[8] && read.flags == (FI_RMA | FI_READ) && holds(a.bytes(0, 100), 2));
    words.fill(0);
    EXPECT_TRUE(stays_empty(a.tx) && words == decltype(words){});
}

TEST(Memory, WriteWithDataTakesNoReceive) {
    auto [a, b] = Pair();
    b.expect();
    fill(a.bytes(0, 20'000), 3);
    must(fi_writedata(a.ep, a.at(), 20'000, a.desc, 77, 0, b.address(1000), fi_mr_key(b.mr), a.fresh()));
    EXPECT_EQ(next(a.tx).flags, FI_RMA | FI_WRITE);
    const Entry got = next(b.rx);
    EXPECT_TRUE(got.op_context == nullptr && got.data == 77 && got.len == 20'000 && holds(b.bytes(1000, 20'000), 3));
    EXPECT_EQ(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    must(fi_write(a.ep, a.at(), 100, a.desc, 0, b.address(1000), fi_mr_key(b.mr), a.fresh()));
    next(a.tx);
    EXPECT_EQ(fi_cntr_read(b.landed), 1U);
    must(fi_inject(a.ep, "x", 1, 0));
    EXPECT_EQ(next(b.rx).op_context, &b.contexts[0]);
}

TEST(Memory, ABadKeyFailsOnlyThatOperation) {
    auto [a, b] = Pair();
    must(fi_write(a.ep, a.at(), 100, a.desc, 0, b.address(), fi_mr_key(b.mr) ^ 0x5a00, a.fresh()));
    const Failure failure = next_failure(a.tx);
    EXPECT_TRUE(failure.err == FI_EINVAL && failure.flags == (FI_RMA | FI_WRITE)) << failure.text;
    must(fi_read(a.ep, a.at(), 100, a.desc, 0, b.address(), fi_mr_key(b.mr), a.fresh()));
    EXPECT_EQ(next(a.tx).op_context, &a.contexts[1]);
}

TEST(Memory, OnEfaTheTargetMustKnowUs) {
    Node a;
    Node b;
    must(fi_read(a.ep, a.at(), 100, a.desc, a.meet(b), b.address(), fi_mr_key(b.mr), a.fresh()));
    if (!is_efa(a)) return static_cast<void>(next(a.tx));
    const Failure failure = next_failure(a.tx);
    EXPECT_TRUE(failure.err == FI_ENOTCONN && failure.prov_errno == 14) << failure.text;
}

TEST(Memory, NeedsItsCapability) {
    auto [a, b] = Pair({.change = [](fi_info& hints) { hints.caps = FI_MSG; }});
    EXPECT_EQ(fi_read(a.ep, a.at(), 8, a.desc, 0, b.address(), fi_mr_key(b.mr), a.fresh()), -FI_EOPNOTSUPP);
}

}  // namespace
}  // namespace anyverbs::test
