#include "nic/profiles/mlx5/devx/firmware.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <string_view>
#include <vector>

#include "nic/profiles/mlx5/devx/handlers.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

struct Rule {
    Opcode opcode;
    const char* name;
    Door door;
    std::size_t input_length = header::length;
    std::size_t output_length = header::length;
    Opcode made_by = Opcode::create_qp;  // For a command about an object.
};

constexpr std::array rules{
    Rule{Opcode::query_hca_cap, "QUERY_HCA_CAP", Door::general},
    Rule{Opcode::query_hca_vport_context, "QUERY_HCA_VPORT_CONTEXT", Door::general},
    Rule{Opcode::query_roce_address, "QUERY_ROCE_ADDRESS", Door::general, header::length, roce_address::length},
    Rule{Opcode::query_lag, "QUERY_LAG", Door::general},
    Rule{Opcode::create_mkey, "CREATE_MKEY", Door::create, create_mkey::length},
    Rule{Opcode::create_cq, "CREATE_CQ", Door::create, create_cq::length},
    Rule{Opcode::create_qp, "CREATE_QP", Door::create, qp_command::length},
    Rule{Opcode::create_dct, "CREATE_DCT", Door::create, dctc::length},
    Rule{Opcode::create_rmp, "CREATE_RMP", Door::create, create_rmp::length},
    Rule{Opcode::reset_to_init, "RST2INIT_QP", Door::modify, qp_command::length},
    Rule{Opcode::init_to_init, "INIT2INIT_QP", Door::modify, qp_command::length},
    Rule{Opcode::init_to_rtr, "INIT2RTR_QP", Door::modify, qp_command::length},
    Rule{Opcode::rtr_to_rts, "RTR2RTS_QP", Door::modify, qp_command::length},
    Rule{Opcode::rts_to_rts, "RTS2RTS_QP", Door::modify, qp_command::length},
    Rule{Opcode::to_error, "2ERR_QP", Door::modify},
    Rule{Opcode::to_reset, "2RST_QP", Door::modify},
    Rule{Opcode::query_qp, "QUERY_QP", Door::query, header::length, qp_command::length},
    Rule{Opcode::query_mkey, "QUERY_MKEY", Door::query, header::length, create_mkey::length, Opcode::create_mkey},
    Rule{Opcode::query_cq, "QUERY_CQ", Door::query, header::length, create_cq::length, Opcode::create_cq},
    Rule{Opcode::query_dct, "QUERY_DCT", Door::query, header::length, dctc::length, Opcode::create_dct},
    Rule{Opcode::query_rmp, "QUERY_RMP", Door::query, header::length, create_rmp::length, Opcode::create_rmp},
};

constexpr std::array door_names{"mlx5dv_devx_general_cmd", "mlx5dv_devx_obj_create", "mlx5dv_devx_obj_modify",
                                "mlx5dv_devx_obj_query"};

const Rule& rule_for(Opcode opcode) {
    constexpr std::uint32_t last_of_cards = 0xb20;
    const auto* rule = std::ranges::find(rules, opcode, &Rule::opcode);
    if (rule != rules.end()) return *rule;
    const auto code = static_cast<std::uint32_t>(opcode);
    if (opcode > Opcode::query_hca_cap && code <= last_of_cards)
        reject_unsupported(Status::bad_opcode, fmt::format("the command with opcode {:#x} is not supported", code));
    reject(Status::bad_opcode, "no command has the opcode {:#x}. It is big-endian, in the first two bytes", code);
}

// What the rules that are shared with verbs refuse, the firmware would. The kernel's own refusals have no status.
CommandRefusal as_firmware(const Refusal& refusal) {
    if (const auto* own = dynamic_cast<const CommandRefusal*>(&refusal)) return *own;
    return {EREMOTEIO, refusal.code() == ENOMEM ? Status::over_limit : Status::bad_parameter, refusal.what()};
}

using Action = std::function<void(const Rule&, Input, Output)>;

void run(Door door, Command command, const Action& action, const std::function<void(const Rule&, Input)>& vet = {}) {
    for (const auto& [name, length] : {std::pair("inlen", command.input.size()), {"outlen", command.output.size()}}) {
        if (length < header::length || length > UINT16_MAX)
            refuse(EINVAL, "{} is {}, and must be {} to {}", name, length, header::length, UINT16_MAX);
    }
    const std::vector<std::byte> copy(command.input.begin(), command.input.end());
    const Input input(copy);
    const Output output(command.output);
    const auto fail = [&](const CommandRefusal& refusal, std::string_view name) {
        // One cause always has the same syndrome, whatever its values.
        const std::string_view cause = refusal.what();
        const std::uint32_t syndrome =
            (std::hash<std::string_view>()(cause.substr(0, cause.find_first_of(" ,"))) & low_24_bits) | 1;
        std::ranges::fill(command.output, std::byte{});
        output.set(header::status, static_cast<std::uint8_t>(refusal.status));
        output.set(header::syndrome, syndrome);
        refuse(refusal.code(), "{} has status {:#x} and syndrome {:#x}: {}", name,
               static_cast<unsigned>(refusal.status), syndrome, cause);
    };
    const Rule* rule = nullptr;
    try {
        rule = &rule_for(input.opcode());
    } catch (const CommandRefusal& refusal) {
        return fail(refusal, "the command");
    }
    if (rule->door != door)
        refuse(EINVAL, "{} is a command for {}", rule->name, door_names[static_cast<std::size_t>(rule->door)]);
    if (vet) vet(*rule, input);
    try {
        if (copy.size() < rule->input_length)
            reject(Status::bad_input_length, "inlen is {}, and must be at least {}", copy.size(), rule->input_length);
        if (output.length() < rule->output_length)
            reject(Status::bad_output_length, "outlen is {}, and must be at least {}", output.length(),
                   rule->output_length);
        std::ranges::fill(command.output, std::byte{});
        action(*rule, input, output);
    } catch (const Refusal& refusal) {
        if (refusal.code() == EPERM) throw;
        fail(as_firmware(refusal), rule->name);
    }
}

// The kernel lets a command reach only the object of the handle.
auto about(Opcode made_by, std::uint32_t number) {
    return [=](const Rule& rule, Input input) {
        if (rule.made_by != made_by)
            refuse(EINVAL, "{} is not for an object from {}", rule.name, rule_for(made_by).name);
        if (input.get(header::number) != number)
            refuse(EINVAL, "{} names the object {:#x}, and this one is {:#x}", rule.name, input.get(header::number),
                   number);
    };
}

Made make(Context& context, Input input) {
    switch (input.opcode()) {
        case Opcode::create_mkey: return create_key(context, input);
        case Opcode::create_cq: return create_completion_queue(context, input);
        case Opcode::create_qp: return create_queue_pair(context, input);
        case Opcode::create_dct: return create_dc_target(context, input);
        default: return create_shared_queue(context, input);
    }
}

}  // namespace

void ask_device(const Context& context, Command command) {
    run(Door::general, command, [&device = context.device()](const Rule& rule, Input input, Output output) {
        switch (rule.opcode) {
            case Opcode::query_hca_cap: return query_capabilities(device, input, output);
            case Opcode::query_hca_vport_context: return query_port(device, input, output);
            case Opcode::query_roce_address: return query_roce_address(device, input, output);
            default: return;  // Zeros say that the port is in no LAG.
        }
    });
}

DevxObject& create(Context& context, Command command) {
    DevxObject* object = nullptr;
    run(Door::create, command, [&](const Rule& /*rule*/, Input input, Output output) {
        object = &Object::create<DevxObject>(context, input, make(context, input));
        output.set(header::number, object->number());
    });
    return *object;
}

// An object's context lies at the same place in the answer to a query as in the command that made it.
void apply(Door door, const DevxObject& object, Command command) {
    const auto action = [&](const Rule& rule, Input input, Output output) {
        if (door == Door::modify) return change_state(static_cast<QueuePair&>(object.subject()), input);
        output.copy(header::context, object.creation().from(header::context).bytes());
        if (rule.opcode == Opcode::query_qp) query_queue_pair(static_cast<QueuePair&>(object.subject()), output);
    };
    run(door, command, action, about(object.creation().opcode(), object.number()));
}

void apply(Door door, QueuePair& made_by_verbs, Command command) {
    const auto action = [&](const Rule& /*rule*/, Input input, Output output) {
        door == Door::modify ? change_state(made_by_verbs, input) : query_queue_pair(made_by_verbs, output);
    };
    run(door, command, action, about(Opcode::create_qp, made_by_verbs.number()));
}

}  // namespace anyverbs::nic::mlx5::devx
