// One conformance test, against the libfabric API alone. It tests our provider, or with FABRIC_UNDER_TEST=efa the
// efa-direct and datagram endpoints of libfabric 2.6. Each difference between the two is marked by differs() or
// OURS_ONLY with its reason, and docs/endpoint.md lists them.
#include <gtest/gtest.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <future>
#include <thread>

#include "support/deadline.hpp"
#include "support/memory.hpp"

namespace anyverbs::test {
namespace {

const bool ours = std::getenv("FABRIC_UNDER_TEST") == nullptr;

template <class Value>
Value differs(Value here, Value efa) {
    return ours ? here : efa;
}

#define OURS_ONLY(reason) \
    if (!ours) GTEST_SKIP() << (reason)

// The FI_OPT_ names that the 1.17 headers lack.
enum Option : int {
    cuda_api_permitted = 10,
    shared_memory_permitted = 11,
    max_msg_size = 12,
    max_rma_size = 14,
    inject_msg_size = 16,
    inject_rma_size = 18,
    emulated_read = FI_OPT_EFA_RNR_RETRY + 1,
    emulated_write = FI_OPT_EFA_RNR_RETRY + 2,
    use_device_rdma = FI_OPT_EFA_RNR_RETRY + 4,
    sendrecv_in_order = FI_OPT_EFA_RNR_RETRY + 5,
    write_in_order = FI_OPT_EFA_RNR_RETRY + 6,
};

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;
using Change = std::function<void(fi_info&)>;

// Null for FI_ENODATA.
Info find(fi_ep_type type, const Change& change = {}) {
    const Info hints(fi_allocinfo(), fi_freeinfo);
    hints->caps = type == FI_EP_RDM ? FI_MSG | FI_RMA | FI_SOURCE : FI_MSG | FI_SOURCE;
    hints->mode = FI_CONTEXT2 | FI_MSG_PREFIX;
    hints->ep_attr->type = type;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    // efa's datagram endpoint is not safe for threads.
    if (ours || type == FI_EP_RDM) hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->fabric_attr->prov_name = strdup(differs("anyverbs", "efa"));
    if (!ours && type == FI_EP_RDM) hints->fabric_attr->name = strdup("efa-direct");
    if (change) change(*hints);
    fi_info* found = nullptr;
    const int status = fi_getinfo(fi_version(), nullptr, nullptr, 0, hints.get(), &found);
    EXPECT_TRUE(status == 0 || status == -FI_ENODATA) << status;
    return {status == 0 ? found : nullptr, fi_freeinfo};
}

struct Failure : fi_cq_err_entry {
    fi_addr_t source_of_newer_versions;
    std::string text;
};

struct Entry : fi_cq_data_entry {
    fi_addr_t source;
};

struct Plan {
    fi_ep_type type = FI_EP_RDM;
    Change change{};
    std::uint64_t bind_flags = 0;
    fi_wait_obj wait = FI_WAIT_NONE;
    std::size_t rnr_retries = 7;
    bool enabled = true;
};

// An endpoint with a domain of its own, and all that it needs.
struct Node {
    explicit Node(const Plan& plan = {}) : info(find(plan.type, plan.change)) {
        if (!info) give_up("there is no such endpoint");
        fi_av_attr table{.type = FI_AV_TABLE};
        fi_cq_attr queue{.format = FI_CQ_FORMAT_DATA, .wait_obj = plan.wait};
        fi_cntr_attr counter{.wait_obj = FI_WAIT_UNSPEC};
        open(fi_fabric(info->fabric_attr, &fabric, nullptr), fabric);
        open(fi_domain(fabric, info.get(), &domain, nullptr), domain);
        open(fi_av_open(domain, &table, &av, nullptr), av);
        mr = enrol(FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
        desc = fi_mr_desc(mr);
        for (fid_cq** cq : {&tx, &rx}) open(fi_cq_open(domain, &queue, cq, nullptr), *cq);
        for (fid_cntr** one : {&sent, &landed}) open(fi_cntr_open(domain, &counter, one, nullptr), *one);
        open(fi_endpoint(domain, info.get(), &ep, nullptr), ep);
        if (plan.rnr_retries != 7) must(set(FI_OPT_EFA_RNR_RETRY, plan.rnr_retries));
        if (plan.enabled) enable(plan.bind_flags);
    }
    Node(const Node&) = delete;
    ~Node() {
        for (; !opened.empty(); opened.pop_back()) EXPECT_EQ(fi_close(opened.back()), 0);
    }

    template <class Handle>
    void open(int status, Handle*& handle, Here here = Here()) {
        must(status, here);
        opened.push_back(&handle->fid);
    }
    fid_mr* enrol(std::uint64_t access) {
        fid_mr* region = nullptr;
        open(fi_mr_reg(domain, memory.data(), memory.size(), access, 0, 0, 0, &region, nullptr), region);
        return region;
    }
    void enable(std::uint64_t bind_flags = 0) const {
        must(fi_ep_bind(ep, &av->fid, 0));
        must(fi_ep_bind(ep, &tx->fid, FI_TRANSMIT | bind_flags));
        must(fi_ep_bind(ep, &rx->fid, FI_RECV));
        must(fi_ep_bind(ep, &sent->fid, FI_SEND));
        must(fi_ep_bind(ep, &landed->fid, FI_RECV | FI_REMOTE_WRITE));
        must(fi_enable(ep));
    }
    [[nodiscard]] std::array<char, 32> name() const {
        std::array<char, 32> bytes{};
        std::size_t size = bytes.size();
        must(fi_getname(&ep->fid, bytes.data(), &size));
        return bytes;
    }
    fi_addr_t meet(const Node& other) const {
        fi_addr_t place = FI_ADDR_NOTAVAIL;
        EXPECT_EQ(fi_av_insert(av, other.name().data(), 1, &place, 0, nullptr), 1);
        return place;
    }
    template <class Value>
    int set(int option, Value value) const {
        return fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
    }
    // The value, or the negative error.
    template <class Value = std::size_t>
    [[nodiscard]] long get(int option) const {
        Value value{};
        std::size_t size = sizeof value;
        const int status = fi_getopt(&ep->fid, FI_OPT_ENDPOINT, option, &value, &size);
        return status != 0 ? status : static_cast<long>(value);
    }

    std::uint8_t* at(std::size_t offset = 0) { return memory.data() + offset; }
    Bytes bytes(std::size_t offset, std::size_t size) { return {at(offset), size}; }
    std::uint64_t address(std::size_t offset = 0) { return reinterpret_cast<std::uintptr_t>(at(offset)); }
    fi_context2* fresh() { return &contexts.emplace_back(); }
    void expect(int count = 1) {
        for (int i = 0; i < count; ++i) must(fi_recv(ep, at(256 * i), 256, desc, FI_ADDR_UNSPEC, fresh()));
    }
    ssize_t send(fi_addr_t peer, std::size_t size, void* context, std::uint64_t flags) {
        const iovec buffer{at(), size};
        const fi_msg message{&buffer, &desc, 1, peer, context, 0};
        return fi_sendmsg(ep, &message, flags);
    }

    Info info;
    std::vector<std::uint8_t> memory = std::vector<std::uint8_t>(1 << 16);
    std::deque<fi_context2> contexts;
    std::vector<fid*> opened;
    fid_fabric* fabric = nullptr;
    fid_domain* domain = nullptr;
    fid_av* av = nullptr;
    fid_mr* mr = nullptr;
    void* desc = nullptr;
    fid_cq *tx = nullptr, *rx = nullptr;
    fid_cntr *sent = nullptr, *landed = nullptr;
    fid_ep* ep = nullptr;
};

// Two that know each other, as address 0.
struct Pair {
    explicit Pair(const Plan& plan = {}) : a(plan), b(plan) { EXPECT_EQ(a.meet(b) + b.meet(a), 0U); }
    Node a, b;
};

ssize_t read_one(fid_cq* cq, Entry& entry) {
    ssize_t status = 0;
    wait_until([&] { return (status = fi_cq_readfrom(cq, &entry, 1, &entry.source)) != -FI_EAGAIN; });
    return status;
}

Entry next(fid_cq* cq, Here here = Here()) {
    Entry entry{};
    if (const ssize_t status = read_one(cq, entry); status != 1) give_up(fi_strerror(static_cast<int>(-status)), here);
    return entry;
}

Failure next_failure(fid_cq* cq, Here here = Here()) {
    Entry entry{};
    Failure failure{};
    if (read_one(cq, entry) != -FI_EAVAIL || fi_cq_readerr(cq, &failure, 0) != 1) give_up("nothing failed", here);
    failure.text = fi_cq_strerror(cq, failure.prov_errno, failure.err_data, nullptr, 0);
    return failure;
}

bool stays_empty(fid_cq* cq) {
    Entry entry{};
    return !happens_within(a_while, [&] { return fi_cq_read(cq, &entry, 1) != -FI_EAGAIN; });
}

bool is_efa(const Node& node) { return node.info->addr_format == FI_ADDR_EFA; }

TEST(Hints, GiveTheAttributes) {
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_DGRAM}) {
        const Info info = find(type);
        ASSERT_TRUE(info);
        const bool reliable = type == FI_EP_RDM;
        const std::uint64_t rma = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        const std::uint64_t messages = FI_MSG | FI_SEND | FI_RECV | FI_SOURCE | FI_LOCAL_COMM | FI_REMOTE_COMM;
        EXPECT_EQ(info->caps, reliable ? messages | rma : messages);
        EXPECT_EQ(info->mode, reliable ? FI_CONTEXT2 : FI_CONTEXT2 | FI_MSG_PREFIX);
        EXPECT_EQ(info->ep_attr->msg_prefix_size, reliable ? 0U : 40U);
        EXPECT_EQ(info->domain_attr->mr_mode, FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY);
        EXPECT_EQ(info->domain_attr->cq_data_size, 4U);
        EXPECT_EQ(info->domain_attr->data_progress, FI_PROGRESS_AUTO);
        EXPECT_EQ(info->tx_attr->msg_order, 0U);
        EXPECT_EQ(info->tx_attr->inject_size, 32U);
        EXPECT_EQ(info->tx_attr->rma_iov_limit, reliable ? 1U : 0U);
        EXPECT_EQ(info->ep_attr->max_msg_size == 1U << 30U, reliable);
    }
    EXPECT_EQ(find(FI_EP_RDM, [](fi_info& hints) { hints.caps = FI_MSG; })->caps & FI_RMA, 0U);
}

TEST(Hints, ThatCannotBeMetGiveNothing) {
    const Change impossible[] = {
        [](fi_info& hints) { hints.mode = FI_CONTEXT; },
        [](fi_info& hints) { hints.domain_attr->mr_mode &= ~FI_MR_LOCAL; },
        [](fi_info& hints) { hints.caps |= FI_TAGGED; },
        [](fi_info& hints) { hints.caps |= FI_ATOMIC; },
        [](fi_info& hints) { hints.caps |= FI_DIRECTED_RECV; },
        [](fi_info& hints) { hints.caps |= FI_MULTI_RECV; },
        [](fi_info& hints) { hints.tx_attr->msg_order = FI_ORDER_SAS; },
        [](fi_info& hints) { hints.tx_attr->inject_size = 4096; },
        [](fi_info& hints) { hints.tx_attr->iov_limit = 9; },
        [](fi_info& hints) { hints.rx_attr->size = 1 << 20; },
        [](fi_info& hints) { hints.ep_attr->max_msg_size = 1ULL << 31U; },
        [](fi_info& hints) { hints.domain_attr->cq_data_size = 8; },
        [](fi_info& hints) { hints.domain_attr->name = strdup("none_0-rdm"); },
        [](fi_info& hints) { hints.addr_format = FI_SOCKADDR_IN; },
    };
    for (const Change& change : impossible) EXPECT_FALSE(find(FI_EP_RDM, change)) << &change - impossible;
    EXPECT_FALSE(find(FI_EP_MSG));
    EXPECT_FALSE(find(FI_EP_DGRAM, [](fi_info& hints) { hints.caps |= FI_RMA; }));
    EXPECT_FALSE(find(FI_EP_DGRAM, [](fi_info& hints) { hints.mode = FI_CONTEXT2; }));
    // Ours takes the smaller context too, for ofi_rxd.
    EXPECT_EQ(!find(FI_EP_DGRAM, [](fi_info& hints) { hints.mode = FI_CONTEXT | FI_MSG_PREFIX; }),
              differs(false, true));
}

TEST(Options, BehaveAsListed) {
    Node node({.enabled = false});
    for (const bool enabled : {false, true}) {
        EXPECT_EQ(node.get(FI_OPT_EFA_RNR_RETRY), enabled ? 3 : 7);
        EXPECT_EQ(node.set(FI_OPT_EFA_RNR_RETRY, std::size_t{3}), enabled ? -FI_EINVAL : 0);
        for (const int option : {max_msg_size, max_rma_size, inject_msg_size, inject_rma_size}) {
            const auto most = static_cast<std::size_t>(node.get(option));
            EXPECT_EQ(most == 0, option == inject_rma_size);
            EXPECT_EQ(node.set(option, most + 1), -FI_EINVAL) << option;
            EXPECT_EQ(node.set(option, most / 2), 0) << option;
            EXPECT_EQ(node.get(option), static_cast<long>(most / 2)) << option;
            EXPECT_EQ(node.set(option, most), 0) << option;
            EXPECT_EQ(node.set(option, char{0}), -FI_EINVAL) << option;
            EXPECT_EQ(node.get<char>(option), -FI_ETOOSMALL) << option;
        }
        EXPECT_EQ(node.get<int>(FI_OPT_FI_HMEM_P2P), FI_HMEM_P2P_REQUIRED);
        EXPECT_EQ(node.set(FI_OPT_FI_HMEM_P2P, int{FI_HMEM_P2P_DISABLED}), -FI_EOPNOTSUPP);
        EXPECT_EQ(node.set(FI_OPT_FI_HMEM_P2P, int{FI_HMEM_P2P_PREFERRED}), 0);
        for (const int option : {emulated_read, emulated_write}) {
            EXPECT_EQ(node.get<bool>(option), 0);
            EXPECT_EQ(node.set(option, false), -FI_ENOPROTOOPT);
        }
        for (const int option :
             {cuda_api_permitted, shared_memory_permitted, use_device_rdma, sendrecv_in_order, write_in_order}) {
            const bool orders = option == sendrecv_in_order || option == write_in_order;
            EXPECT_EQ(node.get<bool>(option), -FI_ENOPROTOOPT) << option;
            EXPECT_EQ(node.set(option, true), orders ? -FI_EOPNOTSUPP : 0) << option;
            EXPECT_EQ(node.set(option, false), option == use_device_rdma ? -FI_EOPNOTSUPP : 0) << option;
        }
        EXPECT_EQ(node.get(FI_OPT_CM_DATA_SIZE), -FI_ENOPROTOOPT);
        std::size_t size = sizeof size;
        EXPECT_EQ(fi_getopt(&node.ep->fid, FI_OPT_ENDPOINT + 1, max_msg_size, &size, &size), -FI_ENOPROTOOPT);
        if (!enabled) node.enable();
    }
}

TEST(Binding, NeedsADirectionAndTheSameDomain) {
    const Node node({.enabled = false});
    const Node other;
    EXPECT_EQ(fi_ep_bind(node.ep, &node.tx->fid, 0), -FI_EBADFLAGS);
    EXPECT_EQ(fi_ep_bind(node.ep, &other.tx->fid, FI_TRANSMIT), -FI_EINVAL);
    EXPECT_EQ(fi_enable(node.ep), -FI_ENOCQ);
    node.enable(FI_SELECTIVE_COMPLETION);
    EXPECT_EQ(fi_close(&node.tx->fid), -FI_EBUSY);
    EXPECT_EQ(fi_close(&node.fabric->fid), -FI_EBUSY);

    std::uint64_t flags = FI_TRANSMIT | FI_RECV;
    EXPECT_EQ(fi_control(&node.ep->fid, FI_GETOPSFLAG, &flags), -FI_EINVAL);
    flags = FI_TRANSMIT | FI_COMPLETION;
    EXPECT_EQ(fi_control(&node.ep->fid, FI_SETOPSFLAG, &flags), 0);
    flags = FI_TRANSMIT;
    EXPECT_EQ(fi_control(&node.ep->fid, FI_GETOPSFLAG, &flags), 0);
    EXPECT_EQ(flags, FI_COMPLETION);
}

TEST(Addresses, AreKeptAndPrinted) {
    const Node node;
    const Node other;
    EXPECT_EQ(node.meet(node), 0U);
    fi_addr_t place = node.meet(other);
    EXPECT_TRUE(place == 1 && node.meet(other) == 1);
    std::array<char, 32> name{};
    std::size_t size = 0;
    EXPECT_TRUE(fi_getname(&node.ep->fid, name.data(), &size) == -FI_ETOOSMALL && size == name.size());
    EXPECT_TRUE(fi_av_lookup(node.av, place, name.data(), &size) == 0 && name == other.name());
    std::array<char, 128> text{};
    size = text.size();
    EXPECT_NE(std::strstr(fi_av_straddr(node.av, name.data(), text.data(), &size), "://["), nullptr);
    EXPECT_EQ(fi_av_remove(node.av, &place, 1, 0), 0);
    EXPECT_EQ(fi_av_lookup(node.av, place, name.data(), &size), -FI_EINVAL);
    name = {};
    EXPECT_TRUE(fi_av_insert(node.av, name.data(), 1, &place, 0, nullptr) == 0 && place == FI_ADDR_NOTAVAIL);
}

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

TEST(Unsupported, CallsSaySo) {
    auto [a, b] = Pair();
    EXPECT_EQ(fi_inject_write(a.ep, "x", 1, 0, b.address(), fi_mr_key(b.mr)), -FI_ENOSYS);
    EXPECT_EQ(fi_cancel(&a.ep->fid, a.fresh()), -FI_ENOSYS);
    EXPECT_EQ(fi_connect(a.ep, b.name().data(), nullptr, 0), -FI_ENOSYS);
    EXPECT_EQ(fi_atomic(a.ep, a.at(), 1, a.desc, 0, b.address(), 0, FI_UINT64, FI_SUM, a.fresh()), -FI_ENOSYS);
    fid_ep* scalable = nullptr;
    EXPECT_EQ(fi_scalable_ep(a.domain, a.info.get(), &scalable, nullptr), -FI_ENOSYS);
}

TEST(Unsupported, NoSlotIsNull) {
    OURS_ONLY("efa leaves the tagged and collective tables null");
    const Node node;
    const fid_ep& ep = *node.ep;
    const void* const tables[] = {ep.fid.ops,     ep.ops,           ep.cm,           ep.msg,          ep.rma,
                                  ep.tagged,      ep.atomic,        ep.collective,   node.av->ops,    node.tx->ops,
                                  node.sent->ops, node.domain->ops, node.domain->mr, node.fabric->ops};
    for (const void* const& table : tables) {
        const auto* words = static_cast<const std::uintptr_t*>(table);
        EXPECT_EQ(std::count(words, words + words[0] / sizeof *words, 0U), 0) << &table - tables;
    }
    EXPECT_EQ(fi_tinject(node.ep, "", 0, 0, 0), -FI_ENOSYS);
    EXPECT_EQ(fi_barrier(node.ep, 0, nullptr), -FI_ENOSYS);
}

TEST(Mistakes, ReturnErrors) {
    OURS_ONLY("efa only asserts most of these, so a release build crashes or posts them");
    auto [a, b] = Pair();
    Node idle({.enabled = false});
    Node datagram({.type = FI_EP_DGRAM});
    void* stale = fi_mr_desc(a.enrol(FI_SEND));
    EXPECT_EQ(fi_recv(a.ep, a.at(), 64, stale, 0, a.fresh()), -FI_EACCES);
    must(fi_close(a.opened.back()));
    a.opened.pop_back();
    for (void* descriptor : {stale, b.desc, static_cast<void*>(nullptr), static_cast<void*>(a.at())}) {
        EXPECT_EQ(fi_send(a.ep, a.at(), 64, descriptor, 0, a.fresh()), -FI_EINVAL);
    }
    EXPECT_EQ(fi_send(a.ep, a.at(a.memory.size() - 8), 64, a.desc, 0, a.fresh()), -FI_EINVAL);
    EXPECT_EQ(a.send(5, 64, a.fresh(), 0), -FI_EINVAL);
    EXPECT_EQ(a.send(FI_ADDR_UNSPEC, 64, a.fresh(), 0), -FI_EINVAL);
    EXPECT_EQ(a.send(0, 64, a.at(1), 0), -FI_EINVAL);
    EXPECT_EQ(a.send(0, a.get(max_msg_size) + 1, a.fresh(), 0), -FI_EMSGSIZE);
    EXPECT_EQ(a.send(0, 64, a.fresh(), FI_FENCE), -FI_EBADFLAGS);
    EXPECT_EQ(fi_inject(a.ep, a.at(), 33, 0), -FI_EMSGSIZE);
    EXPECT_EQ(fi_write(a.ep, a.at(), 8, a.desc, 0, b.address(), 1ULL << 32U, a.fresh()), -FI_EINVAL);
    EXPECT_EQ(idle.send(0, 8, idle.fresh(), 0), -FI_EOPBADSTATE);
    EXPECT_EQ(datagram.send(datagram.meet(datagram), 39, datagram.fresh(), 0), -FI_EINVAL);
    EXPECT_TRUE(stays_empty(a.tx));

    b.expect();  // A refused call closes the batch.
    must(a.send(0, 64, a.fresh(), FI_MORE));
    EXPECT_EQ(a.send(5, 64, a.fresh(), 0), -FI_EINVAL);
    EXPECT_EQ(next(b.rx).len, 64U);
}

TEST(Queues, GiveEachFormatAndServeManyEndpoints) {
    for (const auto& [format, size] :
         {std::pair(FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)), std::pair(FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry))}) {
        Node node;
        fi_cq_attr attributes{.format = format};
        fid_cq* cq = nullptr;
        node.open(fi_cq_open(node.domain, &attributes, &cq, nullptr), cq);
        node.expect(2);
        const fi_addr_t self = node.meet(node);
        for (int i = 0; i < 2; ++i) {
            fid_ep* ep = nullptr;
            node.open(fi_endpoint(node.domain, node.info.get(), &ep, nullptr), ep);
            must(fi_ep_bind(ep, &node.av->fid, 0) | fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) | fi_enable(ep));
            must(fi_send(ep, node.at(1000), 8, node.desc, self, node.fresh()));
        }
        std::array<void*, 8> words{};
        const std::size_t stride = size / sizeof(void*);
        ssize_t count = 0;
        wait_until(
            [&] { return (count += std::max<ssize_t>(0, fi_cq_read(cq, &words[count * stride], 2 - count))) == 2; });
        EXPECT_EQ(std::minmax(words[0], words[stride]), std::minmax<void*>(&node.contexts[2], &node.contexts[3]));
        EXPECT_EQ(words[2 * stride], nullptr);
    }
}

TEST(Waiting, ReadsBlockUntilAnEntryASignalOrTheTimeout) {
    Pair pair({.wait = FI_WAIT_FD});
    Node& a = pair.a;
    Node& b = pair.b;
    Entry entry{};
    const auto read_later = [](fid_cq* cq) {
        return std::async(std::launch::async, [cq] {
            Entry taken{};
            return fi_cq_sread(cq, &taken, 1, nullptr, static_cast<int>(4 * patience().count()));
        });
    };
    const auto result = [](std::future<ssize_t>& read) {
        EXPECT_EQ(read.wait_for(patience()), std::future_status::ready);
        return read.get();
    };
    EXPECT_EQ(fi_cq_sread(b.rx, &entry, 1, nullptr, 5), -FI_EAGAIN);

    // Two threads sleep on the queues of one endpoint, and each is woken for its own.
    a.expect();
    b.expect();
    auto received = read_later(b.rx);
    auto sent = read_later(b.tx);
    EXPECT_EQ(received.wait_for(a_while), std::future_status::timeout);
    must(fi_inject(a.ep, "x", 1, 0));
    EXPECT_EQ(result(received), 1);
    must(b.send(0, 8, b.fresh(), 0));
    EXPECT_EQ(result(sent), 1);

    auto signalled = read_later(b.rx);
    EXPECT_EQ(signalled.wait_for(a_while), std::future_status::timeout);
    EXPECT_EQ(fi_cq_signal(b.rx), 0);
    EXPECT_EQ(result(signalled), differs(-FI_EAGAIN, -FI_ECANCELED));  // fi_cq(3) has ours.
}

TEST(Waiting, ACounterBlocksUntilItsThresholdAnErrorOrTheTimeout) {
    OURS_ONLY("efa's fi_cntr_wait can outlast its timeout for ever");
    Pair pair;
    Node& a = pair.a;
    const int limit = static_cast<int>(patience().count());
    const auto wait_later = [&](std::uint64_t threshold) {
        auto wait =
            std::async(std::launch::async, [&a, threshold, limit] { return fi_cntr_wait(a.sent, threshold, limit); });
        EXPECT_EQ(wait.wait_for(a_while), std::future_status::timeout);
        return wait;
    };
    must(fi_inject(a.ep, "x", 1, 0));
    auto reached = wait_later(1);
    pair.b.expect();
    EXPECT_EQ(reached.get(), 0);
    EXPECT_EQ(fi_cntr_wait(a.sent, 2, 1), -FI_ETIMEDOUT);
    auto failed = wait_later(2);
    wait_until([&] { return fi_cntr_adderr(a.sent, 1) == 0 && failed.wait_for(a_while) == std::future_status::ready; });
    EXPECT_EQ(failed.get(), -FI_EAVAIL);
}

TEST(Waiting, ADescriptorServesAnEventLoop) {
    auto [a, b] = Pair({.wait = FI_WAIT_FD});
    int descriptor = -1;
    fid* queue = &b.rx->fid;
    must(fi_control(queue, FI_GETWAIT, &descriptor));
    b.expect();
    EXPECT_EQ(fi_trywait(b.fabric, &queue, 1), 0);
    EXPECT_FALSE(readable_within(a_while, descriptor));
    must(fi_inject(a.ep, "x", 1, 0));
    EXPECT_TRUE(readable_within(patience(), descriptor));
    EXPECT_EQ(next(b.rx).len, 1U);
}

TEST(Waiting, AnEventQueueHoldsWhatIsWritten) {
    Node node;
    fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
    fid_eq* eq = nullptr;
    node.open(fi_eq_open(node.fabric, &attributes, &eq, nullptr), eq);
    fi_eq_entry entry{.data = 5};
    std::uint32_t type = FI_SHUTDOWN;
    EXPECT_EQ(fi_eq_read(eq, &type, &entry, sizeof entry, 0), -FI_EAGAIN);
    EXPECT_EQ(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), ssize_t{sizeof entry});
    entry = {};
    EXPECT_EQ(fi_eq_sread(eq, &type, &entry, sizeof entry, -1, 0), ssize_t{sizeof entry});
    EXPECT_TRUE(type == FI_NOTIFY && entry.data == 5);
}

}  // namespace
}  // namespace anyverbs::test
