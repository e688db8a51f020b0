// A queue pair with all that it needs, and two of them connected across processes.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <functional>

#include "support/device.hpp"
#include "support/processes.hpp"
#include "support/work.hpp"

namespace anyverbs::test {

inline constexpr std::uint32_t test_qkey = 0x11223344;
// Close to the end of the 24-bit range, so that every longer test wraps it.
inline constexpr std::uint32_t first_psn = 0xfffff0;

struct Options {
    ibv_qp_type type = IBV_QPT_RC;
    bool builders = false;  // Post through ibv_wr_* rather than ibv_post_send.
    std::size_t bytes = std::size_t{64} * kib;
    Memory memory = Memory::ordinary;
    unsigned mr_access = full_access;
    unsigned qp_access = remote_access;
    std::uint32_t depth = 64;
    std::uint32_t pieces = 4;
    std::uint32_t inline_bytes = 64;
    bool signal_all = false;
    bool shared_receives = false;
    std::uint8_t timeout = 18;  // About a second: a busy machine must not exhaust the retries.
    std::uint8_t retries = 7;
    std::uint8_t rnr_retries = 7;
    std::uint8_t rnr_timer = 12;  // 0.64 ms.
    std::uint64_t more_builders = 0;
};

// One call of ibv_modify_qp.
struct Transition {
    ibv_qp_attr attributes;
    int mask;
    int apply(ibv_qp* qp) { return ibv_modify_qp(qp, &attributes, mask); }
};

// With exactly the attributes that the specification requires on the way up to RTS.
Transition transition_to(ibv_qp_state state, const Device& device, const Options& options, const Address& peer);
void bring_up(ibv_qp* qp, const Device& device, const Options& options, const Address& peer,
              ibv_qp_state last = IBV_QPS_RTS, Here here = Here());
// With no other attribute.
int move_to(ibv_qp* qp, ibv_qp_state state);
ibv_qp_state state_of(ibv_qp* qp);

ibv_qp_init_attr_ex describe_qp(const Options& options, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* receive_cq);
Owned<ibv_qp> create_qp(ibv_context* context, ibv_qp_init_attr_ex description, Here here = Here());
Owned<ibv_srq> create_srq(ibv_pd* pd, std::uint32_t depth, std::uint32_t pieces = 1);

// What a peer needs to know.
struct Card {
    Address address;
    Remote memory;
};

struct Endpoint {
    explicit Endpoint(const Device& on, const Options& with = {});

    [[nodiscard]] Card card() const { return {device.address(qp->qp_num), memory.remote()}; }
    void connect(const Card& to, ibv_qp_state last = IBV_QPS_RTS, Here here = Here());
    // Swaps cards, connects, and waits until the other end has too.
    void connect(Channel& other, Here here = Here());

    // The same range of our memory and, where the operation names one, of the peer's.
    [[nodiscard]] Work work(ibv_wr_opcode opcode, std::size_t length = 8, std::size_t offset = 0) const;
    [[nodiscard]] int try_post(Work work) const;
    void post(const Work& work, Here here = Here()) const { must(try_post(work), here); }
    void receive(std::size_t length = 8, std::size_t offset = 0, std::uint64_t id = 0, Here here = Here()) const;

    // These check the status, which is often all that matters.
    ibv_wc sent(ibv_wc_status status = IBV_WC_SUCCESS, Here here = Here()) const {
        return next(send_cq.get(), status, here);
    }
    ibv_wc received(ibv_wc_status status = IBV_WC_SUCCESS, Here here = Here()) const {
        return next(receive_cq.get(), status, here);
    }
    ibv_wc run(const Work& work, ibv_wc_status status = IBV_WC_SUCCESS, Here here = Here()) const {
        post(work, here);
        return sent(status, here);
    }

    [[nodiscard]] ibv_qp_state state() const { return state_of(qp.get()); }
    [[nodiscard]] Bytes bytes(std::size_t offset = 0, std::size_t length = std::dynamic_extent) const {
        return memory.bytes(offset, length);
    }

    const Device& device;
    Options options;
    Region memory;
    Owned<ibv_comp_channel> channel;
    Owned<ibv_cq> send_cq;
    Owned<ibv_cq> receive_cq;
    Owned<ibv_srq> srq;
    Owned<ibv_ah> ah;  // To the peer, for UD.
    Owned<ibv_qp> qp;
    ibv_qp_cap capacity{};  // As granted.
    Card peer{};
};

// An endpoint with a channel to the process at the other end.
struct Side : Endpoint {
    Side(const Device& on, const Options& with, Channel& to) : Endpoint(on, with), other(to) {}
    void barrier(Here here = Here()) { other.barrier(here); }
    Channel& other;
};

using Role = std::function<void(Side&)>;

// Opens the device, connects to the other end of the channel, plays the role, and waits for the other end to finish.
Part connected(const Options& options, const Role& role);
void across(const Options& options, const Role& first, const Role& second);
// The same, but the roles find their queue pairs in RESET, with `peer` filled in.
void across_unconnected(const Options& options, const Role& first, const Role& second);

// Two connected endpoints in the calling process.
struct Loopback {
    explicit Loopback(const Options& options = {});
    Device device;
    Endpoint a;
    Endpoint b;
};

}  // namespace anyverbs::test
