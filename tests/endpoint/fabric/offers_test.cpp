// What a provider offers and what it refuses: hints, options, binding, addresses and bad calls.
#include <rdma/fi_atomic.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>

#include <algorithm>

#include "node.hpp"

namespace anyverbs::test {
namespace {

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
        EXPECT_EQ(info->src_addrlen, 32U);
        EXPECT_TRUE(!reliable || (info->tx_attr->size == 4096 && info->rx_attr->size == 8192));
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
        [](fi_info& hints) { hints.caps |= FI_HMEM; },  // Without FI_MR_HMEM.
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
            EXPECT_EQ(most == 0, option == inject_rma_size && !ours);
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

TEST(Unsupported, CallsSaySo) {
    auto [a, b] = Pair();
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

}  // namespace
}  // namespace anyverbs::test
