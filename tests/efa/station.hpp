// An SRD or UD queue pair on an EFA device, and two of them across processes.
#pragma once

#include <optional>

#include "efa/newer.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {

// What the device says of a failed request, in `vendor_err`.
enum class Fault : std::uint8_t {
    flushed = 1,
    bad_address_handle = 4,
    bad_local_key = 5,
    too_long = 6,
    bad_remote_memory = 7,
    reset_by_peer = 8,
    no_such_qp = 9,
    not_ready = 10,
    receive_too_short = 11,
    bad_response = 12,
    peer_stopped_answering = 13,
    unknown_to_peer = 14,
    peer_never_answered = 15,
    feature_mismatch = 18,
};
testing::AssertionResult failed_with(const ibv_wc& completion, Fault fault);

inline constexpr std::uint16_t unknown_sender = 0xffff;

struct Plan {
    bool srd = true;
    std::uint32_t depth = 64;
    std::size_t bytes = std::size_t{64} * kib;
    Memory memory = Memory::ordinary;
    std::optional<std::uint8_t> rnr_retries;
    bool signal_all = false;
    bool unsolicited = false;
    bool wide = false;               // With 80 inline bytes, also in writes.
    bool second_knows_first = true;  // Whether it holds an address handle for it.
};

// The arguments of efadv_create_qp_ex.
struct SrdBlueprint {
    SrdBlueprint(const Plan& plan, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* receive_cq);
    ibv_qp* create();

    ibv_context* context;
    ibv_qp_init_attr_ex common;
    newer::QpAttributes direct;
    std::uint32_t length = offsetof(newer::QpAttributes, unknown);
};

efadv_device_attr efa_limits(const Device& device);
Owned<ibv_ah> address_handle(const Device& device, const Address& peer, ibv_pd* pd = nullptr);
std::uint16_t number_of(ibv_ah* ah);

// A receive, with what only the extended interface tells. Its immediate is in host order.
struct Arrival : ibv_wc {
    std::optional<ibv_gid> source;
    bool unsolicited = false;
};

// Whom a request is for.
struct Recipient {
    ibv_ah* ah;
    std::uint32_t qp_number;
    std::uint32_t qkey = test_qkey;
};

struct Station {
    explicit Station(const Device& on, const Plan& with = {}, ibv_qp_state state = IBV_QPS_RTS);

    [[nodiscard]] Card card() const { return {device.address(qp->qp_num), memory.remote()}; }
    void bring_up(ibv_qp_state last = IBV_QPS_RTS) const;
    void learn(const Card& of);
    [[nodiscard]] Recipient recipient() const { return {ah.get(), peer.address.qp_number}; }

    // The same range of our memory and, where the operation names one, of the peer's.
    [[nodiscard]] Work work(ibv_wr_opcode opcode, std::size_t length = 8, std::size_t offset = 0) const;
    // One batch through the builders. Returns the result of ibv_wr_complete.
    [[nodiscard]] int try_post(std::vector<Work> batch, std::optional<Recipient> to = {}) const;
    void post(const Work& work, std::optional<Recipient> to = {}, Here here = Here()) const {
        must(try_post({work}, to), here);
    }
    void receive(std::size_t length = 8, std::size_t offset = 0, std::uint64_t id = 0, Here here = Here()) const {
        must(post_receive(qp.get(), {memory.piece(offset, length)}, id), here);
    }
    ibv_wc sent(Here here = Here()) const { return next(send_cq.get(), IBV_WC_SUCCESS, here); }
    ibv_wc run(const Work& work, Here here = Here()) const {
        post(work, {}, here);
        return sent(here);
    }
    // With any status.
    ibv_wc attempt(const Work& work, std::optional<Recipient> to = {}, Here here = Here()) const {
        post(work, to, here);
        return next(send_cq.get(), here);
    }
    Arrival received(Here here = Here()) const;

    [[nodiscard]] ibv_cq* receive_cq() const { return ibv_cq_ex_to_cq(arrivals.get()); }
    [[nodiscard]] Bytes bytes(std::size_t offset = 0, std::size_t length = std::dynamic_extent) const {
        return memory.bytes(offset, length);
    }
    void barrier(Here here = Here()) const { other->barrier(here); }

    const Device& device;
    Plan plan;
    Region memory;
    Owned<ibv_cq> send_cq;
    Owned<ibv_cq_ex> arrivals;
    Owned<ibv_ah> ah;
    Owned<ibv_qp> qp;
    ibv_qp_cap capacity{};  // As granted.
    Card peer{};
    Channel* other = nullptr;
};

using Duty = std::function<void(Station&)>;
void between_stations(const Plan& plan, const Duty& first, const Duty& second);
// In a child process, with a station whose peer is itself.
void alone(const Plan& plan, const Duty& duty);

}  // namespace anyverbs::test
