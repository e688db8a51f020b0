#include "nic/links/eswitch/switch.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "nic/base/refusal.hpp"
#include "nic/links/eswitch/egress.hpp"
#include "nic/links/eswitch/ingress.hpp"

namespace anyverbs::nic::eswitch {
namespace {

// Any process with a seat has it, and need not answer.
const Descriptor& find_file(Core& core) {
    const Rendezvous fabric(core.settings.fabric);
    for (std::uint32_t seat = 0; seat != seats && core.topology.get() == nullptr; ++seat)
        core.topology.borrow_from(fabric.connect(door_name(seat)));
    return core.topology.hold();
}

// The seat is whoever's has claimed its door, so the kernel frees it after `kill -9`.
class Tenancy {
public:
    explicit Tenancy(Core& core) : file_(find_file(core)) {
        resize_memory_file(file_, table_offset(seats));
        board_ = Mapping(file_, sizeof(Board), board_offset);
        const Rendezvous fabric(core.settings.fabric);
        while (!(door = fabric.claim(door_name(number_)))) {
            if (++number_ == seats)
                refuse(ENOMEM,
                       "fabric {} has {} processes with raw packet queue pairs, which is the limit. Separate jobs with "
                       "--fabric",
                       core.settings.fabric, seats);
        }
        if (!vacate()) refuse_errno("empty shared memory");
    }
    Tenancy(const Tenancy&) = delete;
    Tenancy& operator=(const Tenancy&) = delete;
    // In the child of a fork, the seat is still the parent's.
    ~Tenancy() {
        if (getpid() == owner_) static_cast<void>(vacate());
    }

    [[nodiscard]] Seat seat() const noexcept { return {file_, *board_.as<Board>(), number_}; }

    Descriptor door;

private:
    [[nodiscard]] bool vacate() const noexcept {
        seat().station().incarnation = 0;
        return syscall(SYS_fallocate, file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, table_offset(number_),
                       seat_bytes) == 0;
    }

    const Descriptor& file_;
    Mapping board_;
    std::uint32_t number_ = 0;
    pid_t owner_ = getpid();
};

class Switch final : public FrameSwitch {
public:
    explicit Switch(Worker& worker)
        : worker_(worker), tenancy_(worker.core), ingress_(worker, seat_, rules_, tenancy_.door) {
        seat_.station().host = settings::Topology::row_of(worker.core.settings.host);
        seat_.station().poll_state = worker.record->poll_state.load();
    }

    SendStatus transmit(Transfer& transfer) noexcept override { return egress_.transmit(transfer); }

    void add(const Steering& steering) override {
        if (seat_.station().incarnation == 0) {
            seat_.station().incarnation.store(seat_.board.next_serial(), std::memory_order_release);
            ++seat_.board.generation;
        }
        peers_.refresh();
        const auto& matches = steering.rule.matches;
        std::size_t added = 0;
        try {
            for (; added != matches.size(); ++added)
                rules_.add(steering, matches[added], agreed_tag(steering, matches[added]));
        } catch (const std::exception&) {
            while (added != 0) rules_.remove(steering, matches[--added]);
            throw;
        }
    }

    void remove(const Steering& steering) noexcept override {
        worker_.progress();
        for (const ethernet::Match& match : steering.rule.matches) rules_.remove(steering, match);
    }

    bool progress(PollMode mode) noexcept override {
        const bool any = ingress_.progress(mode);
        egress_.resume();
        return any;
    }
    void judge_arrivals(std::uint32_t receives) noexcept override { ingress_.judge_arrivals(receives); }
    void show_poll_state(std::uint32_t word) noexcept override {
        seat_.station().poll_state.store(word, std::memory_order_relaxed);
    }

private:
    // Null unless some process has a rule with the same match on the same port.
    const RuleEntry* find_twin(const Steering& steering, const ethernet::Match& match) noexcept {
        for (const Peer& peer : peers_) {
            if (peer.host != seat_.station().host) continue;
            if (const std::uint32_t slot = find_same(peer.rules(), position_of(steering.device.port()), match))
                return &peer.rules().entries[slot];
        }
        return nullptr;
    }

    // A card keeps one entry for each match, and so one action and one tag.
    std::uint32_t agreed_tag(const Steering& steering, const ethernet::Match& match) {
        const ethernet::FlowRule& rule = steering.rule;
        if (find_twin(steering, match) != nullptr) peers_.forget_the_dead();
        const RuleEntry* twin = find_twin(steering, match);
        if (twin == nullptr) return rule.tag.value_or(0);
        if (twin->drops != rule.drops)
            refuse(EEXIST,
                   "the port has a rule with the same match and priority that {}. Give this one another priority",
                   twin->drops ? "drops" : "does not drop");
        if (rule.tag.value_or(twin->tag) != twin->tag)
            refuse(EEXIST,
                   "the port has a rule with the same match and priority, and the tag {}. Use that tag, or another "
                   "priority",
                   twin->tag);
        return twin->tag;
    }

    Worker& worker_;
    Tenancy tenancy_;
    Seat seat_ = tenancy_.seat();
    OwnRules rules_{seat_};
    Peers peers_{worker_, seat_};
    Egress egress_{worker_, peers_};
    Ingress ingress_;
};

}  // namespace

std::unique_ptr<FrameSwitch> open(Worker& worker) { return std::make_unique<Switch>(worker); }

}  // namespace anyverbs::nic::eswitch
