// Gives DevX a command at each of its calls, beside queues that it can name.
//
// An input is a byte that chooses the length of the output, and then a command. The numbers of objects differ from run
// to run, so a command is stored as its difference from a good one, which the second byte chooses.
#include <cstdlib>
#include <stdexcept>

#include "fuzz/target.hpp"
#include "mlx5/devx.hpp"

namespace anyverbs::fuzz {
namespace {

using namespace test;

constexpr std::uint8_t command_count = 14;

struct Bench {
    DevxSide side;
    DevxRmp shared{side.device, false};
    Umem spare{side.device, std::size_t{64} * kib};
};

Bench& bench() {
    static Bench* const made = [] {
        setenv("ANYVERBS_NIC", "mlx5", 1);
        setenv("ANYVERBS_QUIET", "on", 0);
        return new Bench;
    }();
    return *made;
}

Mailbox good_command(unsigned choice, const DevxQp& qp) {
    const auto& [side, shared, spare] = bench();
    const Device& device = side.device;
    const Address self = device.address(qp.number());
    const KeyEntry entry{side.memory.mr->lkey, side.memory.remote().address, 4096};
    switch (choice % command_count) {
        case 0: return Mailbox(16, 0x100).set(at::op_mod, 1);
        case 1: return Mailbox(16, 0x762);
        case 2: return side.cq.command;
        case 3: return side.qp.command;
        case 4: return shared.command;
        case 5: return describe_dct(device, side.cq.created.number(), shared.created.number());
        case 6: return describe_key(device, 1, 0, 4096).set({0x61, 1}, 1).set({0x320, 32}, spare.umem->umem_id);
        case 7: return describe_key(device, 2, 0, 8192, {entry, entry});
        case 8: return describe_key(device, 3, 0, 8192, {entry, entry});
        case 9: return Mailbox(16, 0x50b).set(at::number, qp.number());
        case 10: return Mailbox(16, 0x50a).set(at::number, qp.number());
        default:
            return qp.transition(static_cast<ibv_qp_state>(choice % command_count - 10), self)
                .set(at::number, qp.number());
    }
}

}  // namespace

void run(std::span<const std::uint8_t> input) {
    if (input.size() < 2) return;
    const DevxSide& side = bench().side;
    const DevxQp qp(side.device, *side.uar, side.cq.created.number());
    for (int state = IBV_QPS_INIT; state < input[1] % command_count - 10; ++state)
        must(
            qp.created.modify(qp.transition(static_cast<ibv_qp_state>(state), side.device.address(qp.number()))).error);
    std::vector<std::uint8_t> in = good_command(input[1], qp).bytes;
    in.resize(input.size() - 2);
    in.shrink_to_fit();
    for (std::size_t index = 0; index != in.size(); ++index) in[index] ^= input[index + 2];
    std::vector<std::uint8_t> out(std::size_t{input[0]} * 2);

    const auto judge = [&out](int error) {
        const bool has_status = !out.empty() && out[0] != 0;
        if (error == EREMOTEIO ? !has_status
            : error == 0       ? has_status
                               : error != EINVAL && error != EOPNOTSUPP && error != EPERM)
            throw std::logic_error("the status does not go with the error " + std::to_string(error));
    };
    ibv_context* context = side.device.context.get();
    judge(mlx5dv_devx_general_cmd(context, in.data(), in.size(), out.data(), out.size()));
    judge(mlx5dv_devx_obj_modify(qp.created.object.get(), in.data(), in.size(), out.data(), out.size()));
    judge(mlx5dv_devx_obj_query(qp.created.object.get(), in.data(), in.size(), out.data(), out.size()));
    const Devx<mlx5dv_devx_obj> made(mlx5dv_devx_obj_create(context, in.data(), in.size(), out.data(), out.size()));
    judge(made ? 0 : errno);
}

std::vector<Input> seeds() {
    std::vector<Input> all;
    for (std::uint8_t choice = 0; choice != command_count; ++choice) {
        Input& seed = all.emplace_back(2 + good_command(choice, bench().side.qp).bytes.size());
        seed[0] = 136;
        seed[1] = choice;
    }
    return all;
}

}  // namespace anyverbs::fuzz
