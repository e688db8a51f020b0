// The states of DC initiators and targets.
#include "mlx5/dc.hpp"

namespace anyverbs::test {
namespace {

// Tries every bit of the mask the other way, each time on a new queue pair.
void check_mask(mlx5dv_dc_type type, ibv_qp_state from, ibv_qp_state to, int optional) {
    SCOPED_TRACE(testing::Message() << "from state " << from << " to " << to);
    const Device device;
    const auto cq = device.create_cq(8);
    const auto srq = create_srq(device.pd.get(), 8);
    Blueprint plan = type == MLX5DV_DCTYPE_DCT ? describe_target(device.pd.get(), cq.get(), srq.get())
                                               : describe_sender(dc, device.pd.get(), cq.get(), cq.get());
    for (int bit = 0; bit <= IBV_QP_DEST_QPN; bit = bit == 0 ? IBV_QP_STATE : 2 * bit) {
        const auto qp = own(Blueprint(plan).create());
        bring_up_dc(qp.get(), type, device, {}, from);
        Transition step = dc_transition(type, to, device);
        step.attributes.cur_qp_state = from;
        step.attributes.alt_ah_attr = step.attributes.ah_attr;
        step.attributes.alt_port_num = port_number;
        step.mask = (from == to ? IBV_QP_STATE : step.mask) ^ bit;
        const bool allowed = (bit & ~optional) == 0;
        EXPECT_EQ(step.apply(qp.get()), allowed ? 0 : EINVAL) << "with bit " << bit << " flipped";
        // A target cannot be queried before RTR.
        EXPECT_EQ(type == MLX5DV_DCTYPE_DCT ? qp->state : state_of(qp.get()), allowed ? to : from)
            << "with bit " << bit << " flipped";
    }
}

TEST(DcStates, InitiatorTakesExactMasks) {
    in_a_process([] {
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_RESET, IBV_QPS_INIT, 0);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_INIT, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QP_PKEY_INDEX | IBV_QP_AV);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER);
        check_mask(MLX5DV_DCTYPE_DCI, IBV_QPS_RTS, IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER);
    });
}

TEST(DcStates, TargetTakesExactMasks) {
    in_a_process([] {
        check_mask(MLX5DV_DCTYPE_DCT, IBV_QPS_RESET, IBV_QPS_INIT, 0);
        check_mask(MLX5DV_DCTYPE_DCT, IBV_QPS_INIT, IBV_QPS_RTR, 0);
    });
}

TEST(DcStates, InitiatorCanAlwaysBeResetAndFailsFromAnyOtherState) {
    in_a_process([] {
        const Device device;
        const Party party(device, dc);
        ibv_qp* const qp = party.qp.get();
        EXPECT_EQ(move_to(qp, IBV_QPS_ERR), EINVAL);
        EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
        EXPECT_EQ(dc_transition(MLX5DV_DCTYPE_DCI, IBV_QPS_RTR, device).apply(qp), EINVAL);
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            bring_up_dc(qp, MLX5DV_DCTYPE_DCI, device, {}, state);
            EXPECT_EQ(move_to(qp, IBV_QPS_SQD), EINVAL);
            EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
            bring_up_dc(qp, MLX5DV_DCTYPE_DCI, device, {}, state);
            EXPECT_EQ(move_to(qp, IBV_QPS_ERR), 0);
            EXPECT_EQ(party.state(), IBV_QPS_ERR);
            EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
        }
    });
}

TEST(DcStates, TargetGetsItsNumberAtReadyToReceiveAndStaysThere) {
    in_a_process([] {
        const Device device;
        const Party party(device, dc);
        const auto target = own(describe_target(device.pd.get(), party.receive_cq.get(), party.srq.get()).create());
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR}) {
            EXPECT_EQ(target->qp_num, 0U);
            bring_up_dc(target.get(), MLX5DV_DCTYPE_DCT, device, {}, state);
            for (const ibv_qp_state illegal : {IBV_QPS_RESET, IBV_QPS_ERR, state}) {
                EXPECT_EQ(move_to(target.get(), illegal), EINVAL);
            }
            EXPECT_EQ(dc_transition(MLX5DV_DCTYPE_DCT, IBV_QPS_RTS, device).apply(target.get()), EINVAL);
        }
        EXPECT_NE(target->qp_num, 0U);
        EXPECT_NE(target->qp_num, party.target->qp_num);
        EXPECT_EQ(state_of(target.get()), IBV_QPS_RTR);
    });
}

}  // namespace
}  // namespace anyverbs::test
