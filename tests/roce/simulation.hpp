// One process that talks to itself through a simulated network. Whatever it sends to the far host comes back as if from
// there, so two of its queue pairs can be the two ends of a connection. Time passes only when a test says so.
#pragma once

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "nic/links/roce/medium.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/transport/counters.hpp"

namespace anyverbs::simulation {

using Bytes = std::vector<std::byte>;
using nic::TransportType;

inline constexpr std::uint64_t millisecond = 1'000'000;
inline constexpr std::uint64_t socket_room = 256 << 10;

// The chance of each, for every packet.
struct Weather {
    double loss = 0;
    double duplication = 0;
    double delay = 0;               // By up to ten times the usual, which reorders.
    std::uint64_t distance_ns = 0;  // Added to the time that each takes.
};

class Network final : public nic::roce::Medium {
public:
    // Starts the NIC on first use, with an mlx5 and an EFA device.
    static Network& get();
    static ibv_gid far_host();

    void reset(const Weather& weather, std::uint64_t seed);
    // Until `done` says so, or that much simulated time has passed. True for the first.
    bool run(
        std::uint64_t longest_ns, const std::function<bool()>& done = [] { return false; });
    // The process is stopped for that long.
    void pause(std::uint64_t time_ns) noexcept { now_ += time_ns; }
    // A packet from the far host, which gets its ICRC here.
    void inject(std::span<const std::byte> packet, const ibv_gid& from = far_host());
    void inject(const nic::roce::Packet& packet, const ibv_gid& from = far_host());
    void inject_management(std::span<const std::byte> datagram);
    // A packet as it is.
    void inject_raw(std::span<const std::byte> packet, const ibv_gid& from = far_host());

    [[nodiscard]] std::uint64_t now() const noexcept override { return now_; }
    [[nodiscard]] static decltype(nic::Counters::wire) counters();

    [[nodiscard]] int last_hop_limit() const noexcept { return last_hop_limit_; }

    // Sees each packet that is sent, without its ICRC, and says whether it goes on.
    void set_tap(std::function<bool(std::span<const std::byte>)> tap);

private:
    void serve(Client& client) override { client_ = &client; }
    void set_alarm(std::uint64_t time) noexcept override { alarm_ = time; }
    [[nodiscard]] std::uint16_t source_port(const nic::roce::Addresses& /*addresses*/) const noexcept override {
        return 0xc123;
    }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept override { return 64; }
    [[nodiscard]] std::uint64_t room() const noexcept override { return socket_room; }
    void send(std::span<const nic::roce::Burst> bursts) noexcept override;
    bool receive() noexcept override { return false; }  // Only run() delivers, so that the NIC thread decides nothing.
    void wake_on_arrival(bool /*wanted*/) noexcept override {}
    void knock(const ibv_gid& /*host*/) noexcept override {}
    void join(const ibv_gid& /*group*/) override {}
    void leave(const ibv_gid& /*group*/) noexcept override {}
    std::unique_ptr<Mailbox> open_mailbox(std::string_view name) override;
    bool forward(std::string_view name, const nic::roce::Addresses& addresses,
                 std::span<const std::byte> bytes) noexcept override;

    bool happens(double chance) { return std::uniform_real_distribution()(random_) < chance; }

    Client* client_ = nullptr;
    std::function<bool(std::span<const std::byte>)> tap_;
    Weather weather_;
    int last_hop_limit_ = 0;
    std::mt19937_64 random_;
    std::uint64_t now_ = millisecond;
    std::uint64_t alarm_ = UINT64_MAX;
    std::multimap<std::uint64_t, Bytes> under_way_;
    std::set<std::string, std::less<>> mailboxes_;
};

struct PairOptions {
    ibv_mtu mtu = IBV_MTU_1024;
    std::uint32_t psn = 0;
    std::uint8_t timeout = 20;
    std::uint8_t retries = 7;
    std::uint8_t rnr_retries = 7;
    bool on_efa = false;           // For UD. SRD always is.
    std::uint32_t more_sends = 0;  // Than Pair::depth.
};

// A sender and a receiver of one transport, with a region each. Around the receiver's lie bytes that no key covers.
class Pair {
public:
    static constexpr std::size_t size = 3 << 20;
    static constexpr std::uint32_t depth = 64;
    static constexpr std::uint32_t access_key = 0x1234;
    static constexpr std::byte guard{0xa5};

    explicit Pair(TransportType transport, const PairOptions& options = {}, std::size_t region_size = size);
    Pair(const Pair&) = delete;
    Pair& operator=(const Pair&) = delete;
    ~Pair();

    // Offsets are into the two regions. An atomic adds `id`.
    void post(ibv_wr_opcode opcode, std::uint64_t id, std::size_t from, std::size_t to, std::uint32_t length);
    void post_receive(std::uint64_t id, std::size_t offset, std::uint32_t length);
    // For XRC: reads a page of the far region through a shared queue of another protection domain.
    void post_foreign_read(std::uint64_t id);
    // Through RESET.
    void restart_receiver();
    // Moves what has completed to `sent` and `received`.
    void poll();
    // Runs the network until that many of each have completed.
    bool await(std::size_t sends, std::size_t receives = 0, std::uint64_t longest_ns = 60'000 * millisecond);

    [[nodiscard]] std::span<std::byte> far() noexcept { return std::span(far_).subspan(guard_size, near.size()); }
    [[nodiscard]] bool guards_are_intact() const noexcept;
    // A request that the receiver would take, with no payload.
    [[nodiscard]] nic::roce::Packet request(nic::roce::Kind kind, std::uint32_t psn) const noexcept;

    Bytes near;
    std::vector<ibv_wc> sent;
    std::vector<ibv_wc> received;
    ibv_qp* sender = nullptr;
    ibv_qp* receiver = nullptr;

private:
    static constexpr std::size_t guard_size = 4096;

    ibv_qp* create(bool sends, const PairOptions& options);
    void connect(ibv_qp* qp, const ibv_qp* peer, const PairOptions& options) const;

    TransportType transport_;
    Bytes far_;
    ibv_context* context_;
    ibv_pd* domain_;
    ibv_cq* completions_;
    ibv_mr* near_region_;
    ibv_mr* far_region_;
    ibv_ah* address_;
    ibv_xrcd* xrc_domain_ = nullptr;
    ibv_srq* shared_queue_ = nullptr;
    std::uint32_t shared_queue_number_ = 0;
    ibv_mr* foreign_region_ = nullptr;
    ibv_srq* foreign_queue_ = nullptr;
};

// Each takes any bytes, and aborts if they break a promise.
void fuzz_packet(std::span<const std::byte> input);
void fuzz_management(std::span<const std::byte> input);
void fuzz_responder(std::span<const std::byte> input);
// Inputs that are nearly right, to start from.
std::vector<Bytes> seeds_for(void (*target)(std::span<const std::byte>));

}  // namespace anyverbs::simulation
