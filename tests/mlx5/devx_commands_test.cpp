// What DevX commands answer, and what they refuse.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "mlx5/devx.hpp"

namespace anyverbs::test {
namespace {

using testing::HasSubstr;

constexpr unsigned bad_parameter = 3;
constexpr unsigned bad_resource = 5;

// In a child process whose explanations come at once.
void explaining(const std::function<void(DevxSide&)>& play) {
    in_a_process([&] {
        setenv("ANYVERBS_VERBOSE", "on", 1);
        DevxSide side;
        play(side);
    });
}

void expect_refusal(const std::function<Answer()>& command, unsigned status, const char* explanation,
                    int error = EREMOTEIO) {
    SCOPED_TRACE(explanation);
    testing::internal::CaptureStderr();
    const Answer answer = command();
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(explanation));
    EXPECT_EQ(answer.error, error);
    EXPECT_EQ(answer.status(), status);
    EXPECT_EQ(answer.output.get(at::syndrome) != 0, status != 0);
}

Mailbox capabilities(const Device& device, unsigned kind) {
    const Answer answer = ask(device, Mailbox(16, 0x100).set(at::op_mod, 2 * kind + 1));
    must(answer.error);
    return answer.output;
}

TEST(DevxCommands, CapabilitiesOfferWhatGpuStacksAndUcxNeed) {
    in_a_process([] {
        const Device device;
        const Mailbox general = capabilities(device, 0);
        EXPECT_EQ(general.get(at::context + Field{0x1b6, 2}), device.ethernet() ? 1 : 0);
        EXPECT_EQ(general.get(at::context + Field{0x1c3, 5}), 30) << "log_max_msg";
        EXPECT_EQ(general.get(at::context + Field{0x1fc, 4}), 1) << "cqe_version";
        EXPECT_EQ(general.get(at::context + Field{0x26b, 5}), 9) << "log_bf_reg_size";
        for (const unsigned flag : {0x108, 0x200, 0x21a, 0x21e, 0x23f})
            EXPECT_EQ(general.get(at::context + Field{flag, 1}), 1) << flag;
        const Mailbox atomics = capabilities(device, 3);
        EXPECT_EQ(atomics.get(at::context + Field{0x90, 16}), 15);
        EXPECT_EQ(atomics.get(at::context + Field{0xb0, 16}), 12);
        EXPECT_EQ(atomics.get(at::context + Field{0xd0, 16}), 12);
        EXPECT_EQ(capabilities(device, 4).get(at::context + Field{0xd0, 16}), device.ethernet() ? 0xc000 : 0);
        EXPECT_EQ(capabilities(device, 0x20).get(at::context + Field{0x2e1, 1}), 0) << "send_dbr_mode_no_dbr_ext";
    });
}

TEST(DevxCommands, AddressQueriesAgreeWithVerbs) {
    in_a_process([] {
        const Device device;
        EXPECT_EQ(ask(device, Mailbox(16, 0x762), 524).output.get(at::context + Field{0x2e0, 16}), device.port.lid);
        const Answer address = ask(device, Mailbox(16, 0x760).set({0x40, 16}, device.gid_index), 48);
        ASSERT_EQ(address.error, device.ethernet() ? 0 : EREMOTEIO);
        if (!device.ethernet()) return;
        EXPECT_EQ(address.output.get(at::context + Field{64, 64}), be64toh(device.gid.global.interface_id));
        EXPECT_EQ(address.output.get(at::context + Field{0xd8, 8}), 2);
    });
}

TEST(DevxCommands, ARefusalHasAStatusAndNamesTheField) {
    explaining([](DevxSide& side) {
        const auto refuses = [&](Mailbox input, Field field, std::uint64_t value, unsigned status,
                                 const char* explanation) {
            input.set(field, value);
            expect_refusal([&]() -> Answer { return Created(side.device, input); }, status, explanation);
        };
        const Mailbox& qp = side.qp.command;
        refuses(qp, at::pd, 0x4321, bad_resource, "CREATE_QP has status 0x5");
        refuses(qp, at::cqn_snd, number_of(side.device.pd.get()), bad_resource,
                "cqn_snd is 0x1, and no completion queue");
        refuses(qp, at::uar_page, 0, bad_resource, "uar_page is 0x0");
        refuses(qp, at::st, 9, bad_parameter, "st is 9");
        refuses(qp, at::log_sq_size, 7, bad_parameter,
                "needs 9216 bytes from wq_umem_offset 0, and the UMEM in wq_umem_id has 5184");
        refuses(qp, at::wq_umem_offset, UINT64_MAX - 63, bad_parameter, "wq_umem_offset");
        refuses(qp, at::dbr_addr, 2, bad_parameter, "dbr_addr puts the doorbell record");
        refuses(qp, at::qpc + Field{0x638, 8}, 2, bad_parameter, "cs_res asks for 64 bytes");
        refuses(side.cq.command, at::context + Field{0xb8, 8}, 0, bad_resource, "mlx5dv_devx_query_eqn");
        refuses(side.cq.command, at::context + Field{0x11, 1}, 1, bad_parameter, "cqe_comp_en is 1");
        const Umem unwritable(side.device, 64 * kib, 0);
        refuses(side.cq.command, {0x2c0, 32}, unwritable.umem->umem_id, bad_parameter, "IBV_ACCESS_LOCAL_WRITE");
        const Device other;
        refuses(qp, at::pd, number_of(other.pd.get()), bad_resource, "another ibv_context");
        refuses(describe_key(side.device, 2, 0, 9, {{side.memory.mr->lkey, 0, 8}}), at::op_mod, 0, bad_parameter,
                "len is 9");
    });
}

TEST(DevxCommands, UnknownShortAndMisdirectedOnesAreRefused) {
    explaining([](DevxSide& side) {
        const Device& device = side.device;
        expect_refusal([&] { return ask(device, Mailbox(16, 0x7777)); }, 2, "no command has the opcode 0x7777");
        const Answer lacking = ask(device, Mailbox(16, 0x939));
        EXPECT_EQ(std::pair(lacking.error, lacking.status()), std::pair(EOPNOTSUPP, 2U));
        expect_refusal([&] { return ask(device, Mailbox(8, 0x100)); }, 0, "inlen is 8", EINVAL);
        expect_refusal([&] { return ask(device, side.qp.command); }, 0, "is a command for mlx5dv_devx_obj_create",
                       EINVAL);
        expect_refusal([&]() -> Answer { return Created(device, Mailbox(64, 0x500)); }, 0x50,
                       "inlen is 64, and must be at least 272");
        expect_refusal([&] { return side.cq.created.modify(Mailbox(16, 0x507)); }, 0,
                       "not for an object from CREATE_CQ", EINVAL);
        expect_refusal(
            [&] {
                Mailbox input = Mailbox(16, 0x50b).set(at::number, side.qp.number());
                const int error =
                    mlx5dv_devx_obj_query(side.qp.created.object.get(), input.bytes.data(), 16, input.bytes.data(), 16);
                return Answer{error, input};
            },
            0x51, "outlen is 16");
    });
}

TEST(DevxCommands, TransitionsFollowTheStateAndQueriesShowThem) {
    explaining([](DevxSide& side) {
        const Address self = side.card().address;
        const Created& qp = side.qp.created;
        const auto step = [&](ibv_qp_state to) { return side.qp.transition(to, self); };
        expect_refusal([&] { return qp.modify(step(IBV_QPS_RTS)); }, 0x10,
                       "for a queue pair in RTR, and the state is RESET");
        must(qp.modify(step(IBV_QPS_INIT)).error);
        expect_refusal([&] { return qp.modify(step(IBV_QPS_RTR).set(at::mtu, 0)); }, bad_parameter, "mtu is 0");
        must(qp.modify(step(IBV_QPS_RTR)).error);
        expect_refusal([&] { return qp.modify(step(IBV_QPS_RTS).set(at::log_sra_max, 5)); }, bad_parameter,
                       "log_sra_max is 5, and must be 0 to 4");
        must(qp.modify(step(IBV_QPS_RTS)).error);
        const Mailbox now = qp.query(0x50b).output;
        EXPECT_EQ(now.get(at::state), 3);
        EXPECT_EQ(now.get(at::remote_qpn), side.qp.number());
        EXPECT_EQ(now.get(at::rights), 7);
        EXPECT_EQ(now.get(at::log_sq_size), 6);
        EXPECT_EQ(now.get(at::cqn_snd), side.cq.created.number());
        must(qp.modify(Mailbox(272, 0x505).set(at::opt_param_mask, 8)).error);
        EXPECT_EQ(qp.query(0x50b).output.get(at::rights), 5) << "only the right that the mask names is lost";
        must(qp.modify(Mailbox(16, 0x507)).error);
        EXPECT_EQ(qp.query(0x50b).output.get(at::state), 6);
        EXPECT_EQ(side.cq.created.query(0x402).output.get(at::context + Field{0x63, 5}), 8);
    });
}

TEST(DevxCommands, AQueuePairFromVerbsTakesThemToo) {
    with_devx([](DevxSide& side) {
        Endpoint made(side.device);
        made.peer = made.card();
        Mailbox output(272);
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            const Mailbox input = side.qp.transition(state, made.peer.address).set(at::number, made.qp->qp_num);
            must(mlx5dv_devx_qp_modify(made.qp.get(), input.bytes.data(), 272, output.bytes.data(), 16));
        }
        made.run(made.work(IBV_WR_RDMA_READ));
        const Mailbox input = Mailbox(16, 0x50b).set(at::number, made.qp->qp_num);
        must(mlx5dv_devx_qp_query(made.qp.get(), input.bytes.data(), 16, output.bytes.data(), 272));
        EXPECT_EQ(output.get(at::state), 3);
        EXPECT_EQ(output.get(at::pd), number_of(side.device.pd.get()));
    });
}

TEST(DevxCommands, WhatIsInUseCannotGoButAUarCan) {
    with_devx([](DevxSide& side) {
        EXPECT_EQ(mlx5dv_devx_obj_destroy(side.cq.created.object.get()), EBUSY);
        EXPECT_EQ(mlx5dv_devx_umem_dereg(side.qp.memory.umem.get()), EBUSY);
        side.uar.reset();
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
        EXPECT_EQ(Created(side.device, side.cq.command).status(), bad_resource);
    });
}

TEST(DevxCommands, ClosingTheContextTakesAllWithIt) {
    in_a_process([] {
        Device device;
        mlx5dv_devx_uar* uar = allocate_uar(device).release();
        DevxCq cq(device, *uar);
        DevxQp qp(device, *uar, cq.created.number());
        qp.connect(device.address(qp.number()));
        qp.sends.post(qp.wqe(MLX5_OPCODE_NOP));
        for (Created* created : {&cq.created, &qp.created}) std::ignore = created->object.release();
        for (Umem* memory : {&cq.memory, &qp.memory}) std::ignore = memory->umem.release();
        std::ignore = device.pd.release();
        EXPECT_EQ(ibv_close_device(device.context.release()), 0);
    });
}

TEST(DevxCommands, AnAsynchronousQueryAnswersThroughItsDescriptor) {
    with_devx([](DevxSide& side) {
        mlx5dv_devx_cmd_comp* answers = mlx5dv_devx_create_cmd_comp(side.device.context.get());
        const Mailbox input = Mailbox(16, 0x50b).set(at::number, side.qp.number());
        must(mlx5dv_devx_obj_query_async(side.qp.created.object.get(), input.bytes.data(), 16, 272, 77, answers));
        EXPECT_TRUE(readable_within(patience(), answers->fd));
        Mailbox answer(8 + 272);
        auto* header = reinterpret_cast<mlx5dv_devx_async_cmd_hdr*>(answer.bytes.data());
        EXPECT_EQ(mlx5dv_devx_get_async_cmd_comp(answers, header, 24), ENOSPC);
        must(mlx5dv_devx_get_async_cmd_comp(answers, header, answer.bytes.size()));
        EXPECT_EQ(header->wr_id, 77);
        EXPECT_EQ(answer.get(64 + at::state), 3);
        mlx5dv_devx_destroy_cmd_comp(answers);
    });
}

class Events {
public:
    Events(const Device& device, bool with_data)
        : channel_(mlx5dv_devx_create_event_channel(
              device.context.get(), static_cast<mlx5dv_devx_create_event_channel_flags>(with_data ? 0 : 1))) {
        must(fcntl(channel_->fd, F_SETFL, O_NONBLOCK));
    }

    void subscribe(const Created& object, std::uint16_t type, std::uint64_t cookie) const {
        must(mlx5dv_devx_subscribe_devx_event(channel_.get(), object.object.get(), sizeof type, &type, cookie));
    }
    // The cookie, and then the entry if there is one.
    [[nodiscard]] Mailbox next() const {
        Mailbox event(72);
        if (!readable_within(patience(), channel_->fd)) give_up("no event has come");
        event.bytes.resize(read(event));
        return event;
    }
    [[nodiscard]] std::uint64_t next_cookie() const { return be64toh(next().get({0, 64})); }
    [[nodiscard]] bool stays_quiet() const {
        Mailbox event(72);
        return !readable_within(a_while, channel_->fd) && read(event) == -1 && errno == EAGAIN;
    }
    [[nodiscard]] mlx5dv_devx_event_channel* get() const { return channel_.get(); }

private:
    ssize_t read(Mailbox& event) const {
        return mlx5dv_devx_get_event(channel_.get(), reinterpret_cast<mlx5dv_devx_async_event_hdr*>(event.bytes.data()),
                                     event.bytes.size());
    }

    Devx<mlx5dv_devx_event_channel> channel_;
};

TEST(DevxEvents, QueuesThatAreArmedThroughOneRegisterEachGetTheirEvent) {
    with_devx([](DevxSide& side) {
        DevxCq second(side.device, *side.uar);
        DevxQp qp(side.device, *side.uar, second.created.number());
        qp.connect(side.device.address(qp.number()));
        const Events events(side.device, false);
        events.subscribe(side.cq.created, 0, 1);
        events.subscribe(second.created, 0, 2);
        side.cq.ring.arm();
        second.ring.arm();
        EXPECT_TRUE(events.stays_quiet());
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
        EXPECT_EQ(events.next_cookie(), 1);
        side.run(side.qp.wqe(MLX5_OPCODE_NOP));
        EXPECT_TRUE(events.stays_quiet()) << "it has not been armed again";
        qp.sends.post(qp.wqe(MLX5_OPCODE_NOP));
        EXPECT_EQ(events.next_cookie(), 2);
    });
}

TEST(DevxEvents, AnOverrunComesWithItsEntryAndToAnEventfd) {
    with_devx(
        [](DevxSide& side) {
            const Events events(side.device, true);
            const Descriptor counter(eventfd(0, 0));
            events.subscribe(side.cq.created, 4, 9);
            must(mlx5dv_devx_subscribe_devx_event_fd(events.get(), counter.get(), side.cq.created.object.get(), 4));
            for (int count = 0; count != 4; ++count) side.qp.sends.post(side.qp.wqe(MLX5_OPCODE_NOP));
            EXPECT_TRUE(events.stays_quiet()) << "all four entries can be used";
            side.qp.sends.post(side.qp.wqe(MLX5_OPCODE_NOP));
            const Mailbox event = events.next();
            EXPECT_EQ(event.get(64 + Field{8, 8}), 4);
            EXPECT_EQ(event.get(64 + Field{0x108, 24}), side.cq.created.number());
            EXPECT_EQ(event.get(64 + Field{0x158, 8}), 1);
            EXPECT_TRUE(readable_within(patience(), counter.get()));
            EXPECT_TRUE(side.device.stays_quiet()) << "verbs know nothing of a DevX object";
        },
        {.log_size = 2});
}

TEST(DevxEvents, TheLastWqeIsAnnouncedAndGoesWithItsObject) {
    with_devx([](DevxSide& side) {
        const DevxRmp shared(side.device, true);
        const Events events(side.device, false);
        for (const bool is_read : {true, false}) {
            const DevxQp qp(side.device, *side.uar, side.cq.created.number(),
                            {.shared_queue = shared.created.number()});
            qp.connect(side.device.address(qp.number()));
            events.subscribe(qp.created, 0x13, 5);
            must(qp.created.modify(Mailbox(16, 0x507)).error);
            if (is_read) {
                EXPECT_EQ(events.next_cookie(), 5);
            }
        }
        EXPECT_TRUE(events.stays_quiet());
    });
}

}  // namespace
}  // namespace anyverbs::test
