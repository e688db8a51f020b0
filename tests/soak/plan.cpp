#include "soak/plan.hpp"

#include <algorithm>
#include <sstream>
#include <vector>

namespace anyverbs::soak {
namespace {

struct Scale {
    std::uint32_t longest;
    std::uint32_t depth;
    std::uint32_t round_trips;
};

// The largest is longer than what the NIC copies in one turn.
constexpr Scale tiny{40, 1024, 24};
constexpr Scale streaming{40, 1024, 1000};
constexpr Scale small{300, 256, 48};
constexpr Scale medium{9'000, 32, 32};
constexpr Scale large{150'000, 8, 12};
constexpr Scale huge{1'200'000, 2, 6};

constexpr std::uint32_t longest_datagram = 4000;
constexpr std::uint32_t longest_srd_send = 8928;

constexpr std::uint32_t words = Plan::atomic_bytes / 16;

ibv_wr_opcode choose_message(Type type, Dice& dice) {
    constexpr auto send = IBV_WR_SEND_WITH_IMM;
    if (type == Type::ud || type == Type::raw) return send;
    // Where messages may be lost or reordered, only their immediate data tells which is which.
    const auto plain = type == Type::uc || type == Type::srd ? send : IBV_WR_SEND;
    return dice.among({send, plain, plain, IBV_WR_RDMA_WRITE_WITH_IMM});
}

ibv_wr_opcode choose_one_sided(Type type, Dice& dice) {
    constexpr auto write = IBV_WR_RDMA_WRITE;
    constexpr auto read = IBV_WR_RDMA_READ;
    if (type == Type::uc) return write;
    if (type == Type::srd || !dice.one_in(8)) return dice.among({write, read});
    return dice.among({IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD});
}

}  // namespace

const std::uint8_t* random_bytes(std::uint64_t choice) {
    constexpr std::uint32_t starts = 1 << 16;
    static const std::vector<std::uint8_t> pool = [] {
        std::vector<std::uint8_t> bytes(starts + Plan::atomic_bytes + huge.depth * huge.longest);
        std::ranges::generate(bytes, [dice = Dice(0)]() mutable { return 1 + dice.below(255); });
        return bytes;
    }();
    return &pool[choice % starts];
}

Plan::Plan(std::uint64_t from_seed, Setting setting) : seed(from_seed), path(setting.path) {
    Dice dice(seed);
    choose_objects(dice, setting);
    choose_traffic(dice, setting);
    choose_troubles(dice);
}

void Plan::choose_objects(Dice& dice, Setting setting) {
    type = dice.among({Type::rc, Type::rc, Type::rc, Type::rc, Type::uc, Type::ud, Type::xrc, Type::dc, Type::srd});
    if (setting.has_frames && dice.one_in(3)) type = Type::raw;
    const bool has_devx = type == Type::rc && dice.one_in(4);
    const unsigned devx_ends = has_devx ? 1 + dice.below(3) : 0;
    devx = {(devx_ends & 1U) != 0, (devx_ends & 2U) != 0};
    managed = type == Type::rc && !has_devx && dice.one_in(3);
    const bool needs_mlx5 = type == Type::dc || has_devx || managed || on_wire();
    nic = type == Type::srd ? Nic::efa : needs_mlx5 || dice.one_in(3) ? Nic::mlx5 : Nic::generic;
    if (type == Type::raw) nic = Nic::generic;  // The one device that is not on the wire.
    stream = setting.stream_odds != 0 && path == Path::one_host && !has_devx && dice.one_in(setting.stream_odds);
    for (const unsigned end : {0U, 1U}) {
        // In a stream, a system call for each operation would take most of the run's time.
        shareable.at(end) = stream || dice.one_in(2);
        dma_buf.at(end) = shareable.at(end) && dice.one_in(stream ? 16 : 4);
    }
    builders = type == Type::dc || type == Type::srd || dice.one_in(2);
    shared_receives = type == Type::xrc || type == Type::dc || (type == Type::rc && !has_devx && dice.one_in(3));
    // XRC and DevX always use the NIC's first worker.
    const bool has_worker = setting.has_workers && type != Type::xrc && !has_devx;
    own_thread = has_worker && dice.one_in(2);
    thread_domain = own_thread && nic != Nic::efa && !shared_receives && dice.one_in(2);
    joins = has_worker && dice.one_in(3);
}

void Plan::choose_traffic(Dice& dice, Setting setting) {
    credits = !reliable() || !dice.one_in(4);
    mtu = dice.among({IBV_MTU_1024, IBV_MTU_4096});

    Scale scale = stream
                      ? streaming
                      : dice.among({tiny, tiny, tiny, tiny, small, small, small, small, medium, medium, large, huge});
    // A run that is after a count has fewer large sessions, whose page faults take much of the time.
    if (setting.stream_odds != 0 && scale.longest > medium.longest && !dice.one_in(5)) scale = small;
    longest = is_datagram() ? std::min(scale.longest, longest_datagram) : scale.longest;
    depth = !stream && dice.one_in(8) ? dice.up_to(scale.depth) : scale.depth;
    receives = !stream && dice.one_in(8) ? dice.up_to(scale.depth) : scale.depth;
    if (has(Trait::devx)) receives = std::min(receives, devx_receives);
    window = atomic_bytes + depth * longest;
    run = stream ? 4 * depth : dice.among({1U, depth, 4 * depth, 4 * depth});
    // Each full queue and each change of route costs a round trip, and with few cores that is a turn of all workers.
    operations = 1 + dice.below(scale.round_trips * std::min({depth, receives, 2 * run}));
}

void Plan::choose_troubles(Dice& dice) {
    mishap =
        dice.one_in(3) ? dice.among({Mishap::deregister, Mishap::fail, Mishap::reset, Mishap::destroy}) : Mishap::none;
    mishap_end = dice.below(2);
    mishap_after = dice.below(operations);
    patient = dice.one_in(on_wire() ? 100 : path == Path::one_host ? 2 : 10);  // The wire's timeouts take seconds.
    for (Remap& remap : remaps) remap = dice.one_in(4) ? Remap(1 + dice.below(remap_names.size() - 1)) : Remap::none;
    for (const unsigned end : {0U, 1U}) {
        // mlx5 could no longer scatter a small message from its CQE to the iova.
        const bool moves = remaps.at(end) == Remap::move || remaps.at(end) == Remap::unmap;
        if (moves && dma_buf.at(end) && nic == Nic::mlx5) remaps.at(end) = Remap::none;
    }
    // After a remapping, each operation may take a system call, so a stream has it near its end.
    remap_after = operations - 1 - dice.below(stream ? std::min(operations, run) : operations);
    join_after = dice.below(operations);
}

bool Plan::has(Trait trait) const {
    switch (trait) {
        case Trait::own_thread: return own_thread;
        case Trait::group: return joins;
        case Trait::simulated_hosts: return path == Path::simulated_hosts;
        case Trait::devx: return devx[0] || devx[1];
        case Trait::dma_buf: return dma_buf[0] || dma_buf[1];
        case Trait::managed: return managed;
        case Trait::stream: return stream;
    }
    return false;
}

Operation Plan::operation(unsigned end, std::uint32_t index) const {
    Dice dice(seed, 1 + end + 2 * std::uint64_t{index});
    // The last is a message, so that the peer can tell when all before it have landed.
    const bool last = index + 1 == operations;
    const bool is_message = is_datagram() || Dice(~seed, end + 2 * (index / run)).one_in(2);
    Operation made{.index = index,
                   .opcode = last         ? IBV_WR_SEND_WITH_IMM
                             : is_message ? choose_message(type, dice)
                                          : choose_one_sided(type, dice)};
    made.signalled = last || !ordered() || index % depth == depth - 1 || dice.one_in(2);
    if (made.is_atomic()) {
        const bool adds = made.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        made.length = 8;
        made.offset = 8 * (dice.below(words) + (adds ? words : 0));
        // The first words take few values, so that a comparison often succeeds.
        made.operand = adds ? dice.bits() : dice.below(3);
        made.swap = dice.below(3);
        return made;
    }
    made.length = dice.up_to(type == Type::srd && made.is_send() ? std::min(longest, longest_srd_send) : longest);
    // Cells are taken in turn, but now and then an operation goes for the same one as that before it.
    made.cell = 1 + (index - (dice.one_in(run) ? 1 : 0)) % depth;
    made.offset = atomic_bytes + (made.cell - 1) * longest + dice.below(longest - made.length + 1);
    if (made.is_read() && made.length <= atomic_bytes && dice.one_in(4 * run)) made.cell = made.offset = 0;
    made.payload = random_bytes(dice.bits());
    const bool plain_only = type == Type::srd && !made.is_send();
    made.is_inline =
        !plain_only && type != Type::raw && !made.is_read() && made.length <= inline_bytes && dice.one_in(2);
    made.split = !plain_only && dice.one_in(4) ? dice.below(made.length) : 0;
    return made;
}

std::string Plan::describe() const {
    std::ostringstream text;
    text << type_names.at(static_cast<std::size_t>(type)) << ' ' << path_names.at(static_cast<std::size_t>(path))
         << ", device " << static_cast<int>(nic) << ", shareable " << shareable[0] << shareable[1] << ", dma-buf "
         << dma_buf[0] << dma_buf[1] << ", DevX " << devx[0] << devx[1] << ", connection manager " << managed
         << ", own thread " << own_thread << ", thread domain " << thread_domain << ", joins " << joins << " after "
         << join_after << ", builders " << builders << ", shared receives " << shared_receives << ", credits "
         << credits << ", " << operations << " operations of up to " << longest << " bytes, depth " << depth << ", "
         << receives << " receives, mishap " << mishap_names.at(static_cast<std::size_t>(mishap)) << " at end "
         << mishap_end << " after " << mishap_after << ", patient " << patient << ", remappings "
         << remap_names.at(static_cast<std::size_t>(remaps[0])) << " and "
         << remap_names.at(static_cast<std::size_t>(remaps[1])) << " after " << remap_after;
    return text.str();
}

}  // namespace anyverbs::soak
