// Raw packet queue pairs and their rules, through the ABI.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstring>
#include <deque>

#include "ethernet/frames.hpp"
#include "support/processes.hpp"
#include "support/work.hpp"

namespace anyverbs::test {

bool is_mlx5();
Mac mac_of(const Device& device);

// The argument of ibv_create_flow.
class Rule {
public:
    explicit Rule(std::uint16_t priority = 0, std::uint32_t flags = 0, ibv_flow_attr_type type = IBV_FLOW_ATTR_NORMAL);

    template <class Spec>
    Rule& with(unsigned type, Spec spec) {
        spec.type = static_cast<ibv_flow_spec_type>(type);
        spec.size = sizeof spec;
        std::memcpy(reinterpret_cast<char*>(&all_) + all_.head.size, &spec, sizeof spec);
        all_.head.size += sizeof spec;
        ++all_.head.num_of_specs;
        return *this;
    }
    Rule& to(const Mac& mac);
    Rule& port(std::uint16_t number, unsigned type = IBV_FLOW_SPEC_UDP);
    Rule& dropping() { return with(IBV_FLOW_SPEC_ACTION_DROP, ibv_flow_spec_action_drop{}); }

    ibv_flow_attr* get() { return &all_.head; }

private:
    struct {
        ibv_flow_attr head;
        std::array<char, 1024> specs;
    } all_{};
};

// Posted receives, and the frames that have filled them.
class Inbox {
public:
    static constexpr std::uint32_t slot_size = 10 * kib;
    static constexpr std::uint32_t slots = 64;

    explicit Inbox(const Device& device);

    // Waits for a frame, and leaves its completion in `last`.
    Frame take(Here here = Here());
    [[nodiscard]] bool stays_empty() const { return test::stays_empty(cq.get()); }
    [[nodiscard]] ibv_sge slot(std::uint64_t index) const { return region.piece(index % slots * slot_size, slot_size); }

    Region region;
    Owned<ibv_cq> cq;
    ibv_wc last{};
};

struct StationOptions {
    std::uint32_t create_flags = 0;
    std::uint32_t mlx5_flags = 0;
    std::uint16_t tso_header = 0;
    std::uint32_t receives = Inbox::slots;  // Posted at once.
};

// A queue pair in RTS. A frame comes back to its own context only by a flag, so each normally has its own.
class Station {
    std::optional<Device> own_device_;

public:
    explicit Station(const StationOptions& options = {}, const Device* shared = nullptr);

    // The rule lasts as long as the station.
    Station& steer(Rule rule, Here here = Here());
    int refusal_of(Rule rule) const { return refusal(ibv_create_flow(qp.get(), rule.get())); }
    void post(std::uint64_t index) const { must(post_receive(qp.get(), {inbox.slot(index)}, index)); }
    // The frame lies in the outbox until the next.
    Work work_for(Frame frame) const;
    void send(const Frame& frame, unsigned flags = 0, Here here = Here()) const;
    void send(const Packet& packet, Here here = Here()) const { send(packet.frame(), 0, here); }

    const Device& device;
    const Mac mac;
    Inbox inbox;
    Region outbox;
    Owned<ibv_cq> sent;
    Owned<ibv_qp> qp;
    std::deque<Owned<ibv_flow>> flows;
};

// Two stations of a process of their own.
void between_stations(const std::function<void(Station& sender, Station& receiver)>& part,
                      const StationOptions& options = {});
// Whether the receiver gets just that frame, or nothing.
bool passes(const Station& sender, Station& receiver, const Packet& packet);

}  // namespace anyverbs::test
