// Extended reliable connections, which deliver to shared receive queues.
#include <fcntl.h>
#include <unistd.h>

#include "support/endpoint.hpp"
#include "support/hosts.hpp"

namespace anyverbs::test {
namespace {

constexpr Options initiator{.type = IBV_QPT_XRC_SEND};
constexpr Options target{.type = IBV_QPT_XRC_RECV};

ibv_xrcd* open_domain(const Device& device, int file, int flags = O_CREAT) {
    ibv_xrcd_init_attr description{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
    return ibv_open_xrcd(device.context.get(), &description);
}

// Where an initiator can deliver.
struct Destination {
    std::uint32_t srq_number;
    Remote memory;
};

// An XRC shared receive queue with its own protection domain, memory and completion queue.
struct Mailbox {
    Mailbox(const Device& device, ibv_xrcd* domain)
        : pd(own(ibv_alloc_pd(device.context.get()))), memory(pd.get(), mib), cq(device.create_cq(16)) {
        ibv_srq_init_attr_ex description{
            .attr = {.max_wr = 8, .max_sge = 1},
            .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
            .srq_type = IBV_SRQT_XRC,
            .pd = pd.get(),
            .xrcd = domain,
            .cq = cq.get(),
        };
        srq = own(ibv_create_srq_ex(device.context.get(), &description));
        must(ibv_get_srq_num(srq.get(), &destination.srq_number));
        destination.memory = memory.remote();
        must(post_receive(srq.get(), {memory.piece(0, mib / 4)}));
        must(post_receive(srq.get(), {memory.piece(mib / 4, 8)}));
    }
    // What `deliver` leaves.
    void expect_delivery(std::uint64_t seed) const {
        EXPECT_EQ(next(cq.get(), IBV_WC_SUCCESS).byte_len, mib / 8);
        EXPECT_EQ(next(cq.get(), IBV_WC_SUCCESS).byte_len, 8U);
        EXPECT_TRUE(holds(memory.bytes(0, mib / 8), seed) && holds(memory.bytes(mib / 2, kib), seed));
        EXPECT_EQ(load_word(memory.bytes(mib - 8)), seed);
    }
    Owned<ibv_pd> pd;
    Region memory;
    Owned<ibv_cq> cq;
    Owned<ibv_srq> srq;
    Destination destination{};
};

void deliver(const Endpoint& from, const Destination& to, std::uint64_t seed) {
    fill(from.bytes(0, mib / 8), seed);
    from.run(from.work(IBV_WR_SEND, mib / 8).to_srq(to.srq_number));
    from.run(from.work(IBV_WR_RDMA_WRITE, kib).to(to.memory + mib / 2).to_srq(to.srq_number));
    from.run(from.work(IBV_WR_RDMA_READ, kib, mib / 2).to(to.memory + mib / 2).to_srq(to.srq_number));
    EXPECT_TRUE(holds(from.bytes(mib / 2, kib), seed));
    from.run(from.work(IBV_WR_ATOMIC_FETCH_AND_ADD).to(to.memory + (mib - 8)).operands(seed).to_srq(to.srq_number));
    from.run(from.work(IBV_WR_SEND).to_srq(to.srq_number));
}

Owned<ibv_qp> create_target(const Device& device, ibv_xrcd* domain) {
    return create_qp(device.context.get(),
                     {.qp_type = target.type, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain});
}

ibv_qp* open_target(const Device& device, ibv_xrcd* domain, std::uint32_t number) {
    ibv_qp_open_attr wanted{IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, number, domain,
                            nullptr, target.type};
    return ibv_open_qp(device.context.get(), &wanted);
}

Owned<ibv_qp> accept(const Device& device, ibv_xrcd* domain, Channel& other) {
    auto qp = create_target(device, domain);
    bring_up(qp.get(), device, target, other.exchange(Card{device.address(qp->qp_num)}).address, IBV_QPS_RTS);
    other.barrier();
    return qp;
}

class Xrc : public testing::Test {
protected:
    void SetUp() override { SKIP_UNLESS(offers(IBV_DEVICE_XRC)); }

    static Part initiating(const Role& role, bool builders = false) {
        return connected({.type = initiator.type, .builders = builders, .bytes = mib}, role);
    }
};

TEST_F(Xrc, OneConnectionReachesSeveralQueues) {
    const auto role = [](Side& side) {
        deliver(side, side.other.hear<Destination>(), 1);
        deliver(side, side.other.hear<Destination>(), 2);
    };
    for (const bool builders : {false, true}) {
        in_two_processes(initiating(role, builders), [](Channel& other) {
            const Device device;
            const auto domain = own(open_domain(device, -1));
            const auto qp = accept(device, domain.get(), other);
            const Mailbox first(device, domain.get());
            const Mailbox second(device, domain.get());
            other.tell(first.destination);
            other.tell(second.destination);
            other.barrier();
            first.expect_delivery(1);
            second.expect_delivery(2);
            ASSERT_EQ(ibv_destroy_cq(first.cq.get()), EBUSY);
        });
    }
}

TEST_F(Xrc, QueueMayLiveInAnotherProcessThanTheTarget) {
    const Mapping name(1, Memory::shared_file);
    Child neighbour(Host::same, [&](Channel& parent) {
        const Device device;
        const auto domain = own(open_domain(device, name.file()));
        const Mailbox mailbox(device, domain.get());
        parent.tell(mailbox.destination);
        mailbox.expect_delivery(1);
        parent.barrier();
    });
    Child sender(initiating([](Side& side) {
        const auto far = side.other.hear<Destination>();
        const auto near = side.other.hear<Destination>();
        deliver(side, far, 1);
        deliver(side, near, 2);
    }));
    const Device device;
    const auto domain = own(open_domain(device, name.file()));
    const auto qp = accept(device, domain.get(), sender.channel());
    const Mailbox mailbox(device, domain.get());
    sender.channel().tell(neighbour.channel().hear<Destination>());
    sender.channel().tell(mailbox.destination);
    mailbox.expect_delivery(2);
    sender.channel().barrier();
    neighbour.channel().barrier();
}

// The queue's process has yet to meet the target's, which cannot answer.
TEST_F(Xrc, StoppedTargetHoldsUpNoOtherConnection) {
    if (has_two_hosts()) GTEST_SKIP() << "all three processes are on one host";
    const Mapping name(1, Memory::shared_file);
    Child holder([&](Channel& parent) {
        const Device device;
        const auto domain = own(open_domain(device, name.file()));
        const auto qp = accept(device, domain.get(), parent);
        parent.barrier();
    });
    Child neighbour(connected({}, [&](Side& side) {
        const auto domain = own(open_domain(side.device, name.file()));
        const Mailbox mailbox(side.device, domain.get());
        side.receive();
        side.other.tell(mailbox.destination);
        side.received();
        next(mailbox.cq.get(), IBV_WC_SUCCESS);
    }));
    connected({}, [&](Side& side) {
        Endpoint sender(side.device, initiator);
        sender.connect(holder.channel());
        const auto far = side.other.hear<Destination>();
        holder.stop();
        sender.post(sender.work(IBV_WR_SEND).to_srq(far.srq_number));
        side.run(side.work(IBV_WR_SEND));
        holder.resume();
        sender.sent();
    })(neighbour.channel());
    holder.channel().barrier();
}

TEST_F(Xrc, QueueOfAnotherDomainIsOutOfReach) {
    const auto role = [](Side& side) {
        side.run(side.work(IBV_WR_SEND).to_srq(side.other.hear<Destination>().srq_number), IBV_WC_REM_INV_REQ_ERR);
    };
    in_two_processes(initiating(role), [](Channel& other) {
        const Device device;
        const auto domain = own(open_domain(device, -1));
        const auto foreign = own(open_domain(device, -1));
        const auto qp = accept(device, domain.get(), other);
        const Mailbox mailbox(device, foreign.get());
        other.tell(mailbox.destination);
        other.barrier();
        EXPECT_TRUE(stays_empty(mailbox.cq.get()));
    });
}

TEST_F(Xrc, OpenedTargetOutlivesTheFirstHandle) {
    const Mapping name(1, Memory::shared_file);
    in_two_processes(initiating([](Side& side) { deliver(side, side.other.hear<Destination>(), 1); }),
                     [&](Channel& other) {
                         const Device device;
                         const auto domain = own(open_domain(device, name.file()));
                         auto created = accept(device, domain.get(), other);
                         const auto opened = own(open_target(device, domain.get(), created->qp_num));
                         EXPECT_EQ(opened->qp_num, created->qp_num);
                         EXPECT_EQ(refusal(open_target(device, domain.get(), created->qp_num ^ 0x800U)), EINVAL);
                         created.reset();
                         const Mailbox mailbox(device, domain.get());
                         other.tell(mailbox.destination);
                         other.barrier();
                         mailbox.expect_delivery(1);
                     });
}

TEST_F(Xrc, AnotherProcessCanOpenTheTarget) {
    const Mapping name(1, Memory::shared_file);
    Child neighbour(Host::same, [&](Channel& parent) {
        const auto number = parent.hear<std::uint32_t>();
        const Device device;
        const auto domain = own(open_domain(device, name.file(), 0));
        const auto opened = own(open_target(device, domain.get(), number));
        EXPECT_EQ(state_of(opened.get()), IBV_QPS_RTS);
        const Mailbox mailbox(device, domain.get());
        parent.tell(mailbox.destination);
        mailbox.expect_delivery(1);
        parent.barrier();
    });
    Child sender(initiating([](Side& side) { deliver(side, side.other.hear<Destination>(), 1); }));
    const Device device;
    const auto domain = own(open_domain(device, name.file()));
    auto created = accept(device, domain.get(), sender.channel());
    neighbour.channel().tell(created->qp_num);
    const auto destination = neighbour.channel().hear<Destination>();
    created.reset();
    sender.channel().tell(destination);
    sender.channel().barrier();
    neighbour.channel().barrier();
}

TEST_F(Xrc, DestroyingTheTargetUnderTrafficCostsAnotherProcessNoReceive) {
    constexpr int rounds = 20;
    const Mapping name(1, Memory::shared_file);
    Child neighbour(Host::same, [&](Channel& parent) {
        const Device device;
        const auto domain = own(open_domain(device, name.file()));
        const Mailbox mailbox(device, domain.get());
        parent.tell(mailbox.destination);
        mailbox.expect_delivery(1);
        while (!parent.has_news()) {
            must(post_receive(mailbox.srq.get(), {mailbox.memory.piece(0, mib / 4)}));
            ibv_wc completion{};
            wait_until([&] { return ibv_poll_cq(mailbox.cq.get(), 1, &completion) == 1 || parent.has_news(); });
        }
    });
    Child sender([&](Channel& parent) {
        const Device device;
        const auto to = parent.hear<Destination>();
        for (int round = 0; round < rounds; ++round) {
            Endpoint end(device, {.type = initiator.type, .bytes = mib, .timeout = 8, .rnr_timer = 1});
            end.connect(parent);
            if (round == 0) deliver(end, to, 1);
            const ibv_sge piece = end.memory.piece(0, mib / 16);
            const Work message = end.work(IBV_WR_SEND).from({piece, piece, piece, piece}).to_srq(to.srq_number);
            end.run(message);
            parent.barrier();
            do {
                end.post(message);
            } while (next(end.send_cq.get()).status == IBV_WC_SUCCESS);
        }
    });
    const Device device;
    const auto domain = own(open_domain(device, name.file()));
    sender.channel().tell(neighbour.channel().hear<Destination>());
    for (int round = 0; round < rounds; ++round) {
        const auto qp = accept(device, domain.get(), sender.channel());
        sender.channel().barrier();
        usleep(100 * round);
    }
    sender.join();
    neighbour.channel().tell('.');
    neighbour.join();
}

TEST_F(Xrc, DomainExistsWhileAnyProcessHoldsIt) {
    if (has_two_hosts()) GTEST_SKIP() << "an XRC domain belongs to one host";
    const Mapping name(1, Memory::shared_file);
    in_two_processes(
        [&](Channel& other) {
            const Device device;
            EXPECT_NE(refusal(open_domain(device, name.file(), 0)), 0);
            auto domain = own(open_domain(device, name.file(), O_CREAT | O_EXCL));
            other.barrier();
            other.barrier();
            domain.reset();
            EXPECT_NE(refusal(open_domain(device, name.file(), O_CREAT | O_EXCL)), 0);
            other.barrier();
            other.barrier();
            EXPECT_EQ(refusal(open_domain(device, name.file(), O_CREAT | O_EXCL)), 0);
        },
        [&](Channel& other) {
            const Device device;
            other.barrier();
            EXPECT_NE(refusal(open_domain(device, name.file(), O_CREAT | O_EXCL)), 0);
            auto domain = own(open_domain(device, name.file(), 0));
            other.barrier();
            other.barrier();
            domain.reset();
            other.barrier();
        });
}

}  // namespace
}  // namespace anyverbs::test
