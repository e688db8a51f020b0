// What programs for GPUs ask of efa-direct: their memory, injected writes, the rings, and the device's counters.
#include <rdma/fi_rma.h>

#include <atomic>

#include "gpu/checks.hpp"
#include "node.hpp"

namespace anyverbs::test {
namespace {

// The structs of fi_ext_efa.h.
struct Ring {
    std::uint8_t* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
    std::uint32_t* doorbell;  // These two are not of a completion queue.
    std::uint32_t max_batch;
};
using Words = std::array<std::uint64_t, 10>;
struct Gda {
    int (*query_addr)(fid_ep*, fi_addr_t, std::uint16_t*, std::uint16_t*, std::uint32_t*);
    int (*query_qp_wqs)(fid_ep*, Ring*, Ring*);
    int (*query_cq)(fid_cq*, Ring*);
    int (*cq_open_ext)(fid_domain*, fi_cq_attr*, const Words*, fid_cq**, void*);
    std::uint64_t (*get_mr_lkey)(fid_mr*);
    int (*cntr_open_ext)(fid_domain*, fi_cntr_attr*, fid_cntr**, void*, const Words*);
};

std::uint64_t address_of(const Mapping& memory) { return reinterpret_cast<std::uintptr_t>(memory.data()); }

// Null if the device has none.
const Gda* gda_of(const Node& node) {
    void* table = nullptr;
    EXPECT_EQ(fi_open_ops(&node.domain->fid, "efa gda ops", 0, &table, nullptr), is_efa(node) ? 0 : -FI_EOPNOTSUPP);
    return static_cast<const Gda*>(table);
}

// Writes the first word of one node to the other through the rings, and waits for the completion there.
void write_by_hand(const Gda& gda, Node& from, Node& to, const std::uint8_t* completions) {
    std::uint16_t handle = 0;
    std::uint16_t number = 0;
    std::uint32_t key = 0;
    Ring sends{};
    Ring receives{};
    to.meet(from);
    must(gda.query_addr(from.ep, from.meet(to), &handle, &number, &key));
    must(gda.query_qp_wqs(from.ep, &sends, &receives));
    store_word(from.bytes(0, 8), 4242);
    const std::array<std::uint64_t, 8> entry{0x1c820007 | std::uint64_t{number} << 32U | 1ULL << 48U,
                                             std::uint64_t{handle} << 32U,
                                             key,
                                             0,
                                             8 | fi_mr_key(to.mr) << 32U,
                                             to.address(),
                                             8 | (gda.get_mr_lkey(from.mr) & 0xffffffU) << 32U,
                                             from.address()};
    std::memcpy(sends.buffer, entry.data(), sizeof entry);
    std::atomic_ref(*sends.doorbell) = 1;
    const Bytes first(const_cast<std::uint8_t*>(completions), 8);
    wait_until([&] { return (load_word(first) & 0x01000000) != 0; });
    EXPECT_EQ(load_word(first) & 0xffffff, 7U);
    EXPECT_EQ(load_word(to.bytes(0, 8)), 4242U);
}

// Closes it after the node's endpoint.
void adopt(Node& node, fid& object) { node.opened.insert(node.opened.end() - 1, &object); }

TEST(Gda, GivesTheRingsOfAnEndpointWithOneQueue) {
    Node near({.enabled = false});
    Node far;
    const Gda* gda = gda_of(near);
    if (gda == nullptr) return;
    must(fi_ep_bind(near.ep, &near.av->fid, 0) | fi_ep_bind(near.ep, &near.tx->fid, FI_TRANSMIT | FI_RECV));
    must(fi_enable(near.ep));
    Ring completions{};
    must(gda->query_cq(near.tx, &completions));
    write_by_hand(*gda, near, far, completions.buffer);
    if (!ours) return;
    EXPECT_EQ(near.send(0, 8, near.fresh(), 0), -FI_EOPBADSTATE);
    EXPECT_EQ(gda->query_cq(far.tx, &completions), -FI_EOPNOTSUPP);
}

TEST(Gda, PutsCompletionsAndCountsInADmaBuf) {
    OURS_ONLY("efa wants a variable for its counters");
    const Mapping memory(std::size_t{64} * kib, Memory::memfd);
    Node near({.enabled = false});
    Node far;
    const Gda* gda = gda_of(near);
    if (gda == nullptr) return;
    const auto file = static_cast<std::uint64_t>(memory.file());
    fi_cq_attr queue{.size = 512};
    fi_cntr_attr counting{};
    fid_cq* cq = nullptr;
    fid_cntr* counter = nullptr;
    const Words too_small{1, address_of(memory) + 4096, 64, 4096, file};
    EXPECT_EQ(gda->cq_open_ext(near.domain, &queue, &too_small, &cq, nullptr), -FI_EINVAL);
    const Words ring_place{1, address_of(memory) + 4096, std::size_t{32} * kib, 4096, file};
    must(gda->cq_open_ext(near.domain, &queue, &ring_place, &cq, nullptr));
    adopt(near, cq->fid);
    const Words count_place{0, 1, 0, 16, file, 1};
    must(gda->cntr_open_ext(near.domain, &counting, &counter, nullptr, &count_place));
    adopt(near, counter->fid);
    must(fi_ep_bind(near.ep, &near.av->fid, 0) | fi_ep_bind(near.ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    must(fi_ep_bind(near.ep, &counter->fid, FI_WRITE) | fi_enable(near.ep));
    must(fi_cntr_set(counter, 40));

    Ring completions{};
    must(gda->query_cq(cq, &completions));
    EXPECT_EQ(completions.buffer, memory.data() + 4096);
    write_by_hand(*gda, near, far, completions.buffer);
    wait_until([&] { return load_word(memory.bytes(16)) == 41; });
    EXPECT_EQ(fi_cntr_read(counter), 41U);
}

TEST(RmaEvents, CountPlainWritesWhereTheDeviceCan) {
    OURS_ONLY("efa does not offer them");
    const Change events = [](fi_info& hints) { hints.caps |= FI_RMA_EVENT; };
    if (!is_efa(Node())) {
        EXPECT_FALSE(find(FI_EP_RDM, events));
        return;
    }
    auto [a, b] = Pair({.change = events});
    must(fi_write(a.ep, a.at(), 8, a.desc, 0, b.address(), fi_mr_key(b.mr), a.fresh()));
    must(fi_writedata(a.ep, a.at(), 8, a.desc, 5, 0, b.address(), fi_mr_key(b.mr), a.fresh()));
    EXPECT_EQ(fi_cntr_wait(b.landed, 2, 20'000), 0);
    EXPECT_EQ(next(b.rx).data, 5U);
    EXPECT_EQ(fi_cntr_read(b.landed), 2U);
}

TEST(InjectedWrites, AreCopiedDuringTheCall) {
    OURS_ONLY("efa has them only with wide entries");
    auto [a, b] = Pair({.change = [](fi_info& hints) { hints.tx_attr->size = 4; }});
    for (std::uint64_t i = 1; i <= 50; ++i) {
        std::uint64_t word = i;
        wait_until([&, ep = a.ep, at = b.address(8 * i), key = fi_mr_key(b.mr)] {
            return fi_inject_writedata(ep, &word, 8, i, 0, at, key) == 0;
        });
        word = 0;
    }
    for (int i = 0; i < 50; ++i) {
        const Entry entry = next(b.rx);
        EXPECT_EQ(load_word(b.bytes(8 * entry.data, 8)), entry.data);
    }
    EXPECT_EQ(fi_inject_write(a.ep, a.at(), 33, 0, b.address(), fi_mr_key(b.mr)), -FI_EMSGSIZE);
    EXPECT_TRUE(stays_empty(a.tx));
}

TEST(DeliveryComplete, EndsEachOperationOnceWithItsOwnStatus) {
    auto [a, b] = Pair({.change = [](fi_info& hints) { hints.tx_attr->op_flags = FI_DELIVERY_COMPLETE; }});
    b.expect();
    must(fi_send(a.ep, a.at(), 64, a.desc, 0, a.fresh()));
    const Entry sent = next(a.tx);
    EXPECT_TRUE(sent.op_context == &a.contexts[0] && sent.flags == (FI_MSG | FI_SEND));
    EXPECT_EQ(next(b.rx).len, 64U);

    must(fi_write(a.ep, a.at(), 100, a.desc, 0, b.address(), fi_mr_key(b.mr) ^ 0x5a00, a.fresh()));
    const Failure failure = next_failure(a.tx);
    EXPECT_TRUE(failure.err == FI_EINVAL && failure.op_context == &a.contexts[1]) << failure.text;

    fill(a.bytes(0, 100), 3);
    must(fi_writedata(a.ep, a.at(), 100, a.desc, 7, 0, b.address(), fi_mr_key(b.mr), a.fresh()));
    const Entry written = next(a.tx);
    EXPECT_TRUE(written.op_context == &a.contexts[2] && written.flags == (FI_RMA | FI_WRITE));
    EXPECT_TRUE(holds(b.bytes(0, 100), 3));
    EXPECT_EQ(next(b.rx).data, 7U);
    EXPECT_TRUE(stays_empty(a.tx));
}

TEST(Descriptors, MayBeTheRegionItself) {
    auto [a, b] = Pair();
    b.expect();
    must(fi_send(a.ep, a.at(), 64, a.mr, 0, a.fresh()));
    EXPECT_EQ(next(b.rx).len, 64U);
}

TEST(Hmem, MovesShortMessagesBetweenAGpuAndADmaBuf) {
    if (!ours || !is_stand_in()) GTEST_SKIP() << "it needs the stand-in for CUDA";
    const cuda::Buffer buffer(page_size());
    const Mapping file(page_size(), Memory::memfd);
    auto [a, b] = Pair({.change = [](fi_info& hints) {
        hints.caps |= FI_HMEM;
        hints.domain_attr->mr_mode |= FI_MR_HMEM;
    }});
    EXPECT_NE(a.info->caps & a.info->tx_attr->caps & FI_HMEM, 0U);
    const auto enrol = [](Node& node, const void* where, std::uint64_t flags) {
        const fi_mr_attr attributes{.mr_iov = static_cast<const iovec*>(where),
                                    .iov_count = 1,
                                    .access = FI_SEND | FI_RECV,
                                    .iface = FI_HMEM_CUDA};
        fid_mr* region = nullptr;
        node.open(fi_mr_regattr(node.domain, &attributes, flags, &region), region);
        return fi_mr_desc(region);
    };
    const iovec on_gpu{buffer.data(), buffer.size()};
    const Words dma_buf{static_cast<std::uint64_t>(file.file()), 64, 100, 0x7000};
    void* source = enrol(a, &on_gpu, 0);
    fill(buffer, 0, 8, 3);
    must(fi_recv(b.ep, reinterpret_cast<void*>(0x7050), 8, enrol(b, &dma_buf, 1ULL << 40U), 0, b.fresh()));
    must(fi_send(a.ep, buffer.data(), 8, source, 0, a.fresh()));
    EXPECT_EQ(next(b.rx).len, 8U);
    EXPECT_TRUE(holds(file.bytes(0x50, 8), 3));
    next(a.tx);
    const iovec word{buffer.data(), 8};
    const fi_msg message{&word, &source, 1, 0, a.fresh(), 0};
    EXPECT_EQ(fi_sendmsg(a.ep, &message, FI_INJECT), -FI_EOPNOTSUPP);
}

}  // namespace
}  // namespace anyverbs::test
