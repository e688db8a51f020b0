// One worker's channels to and from the processes of this host.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <unordered_map>

#include "nic/links/shm/active_set.hpp"
#include "nic/links/shm/inbound.hpp"
#include "nic/links/shm/outbound.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic::shm {

class Node;

class alignas(apart) ShmLink final : public LocalLink {
public:
    ShmLink(Node& node, Worker& worker);

    Route* route(const QpContext& from, const Path& path, std::uint32_t qpn) noexcept override;
    bool progress(PollMode mode) noexcept override { return poll(mode); }
    bool revoke(const Revoked& revoked) noexcept override;
    bool recall(std::uint32_t qpn, std::uint64_t since_ns) noexcept override;
    void join(const ibv_gid& group) override;
    void leave(const ibv_gid& group) noexcept override;

    [[nodiscard]] Node& node() const noexcept { return node_; }
    [[nodiscard]] Worker& worker() const noexcept { return worker_; }
    [[nodiscard]] ActiveSet<Inbound>& inbounds() noexcept { return active_inbounds_; }
    [[nodiscard]] ActiveSet<Outbound>& outbounds() noexcept { return active_outbounds_; }
    void activate(Outbound& outbound) noexcept;

    // The rest need all workers. A channel end enrols itself for as long as it lives.
    void enrol(Inbound& inbound);
    void dismiss(Inbound& inbound) noexcept;
    void enrol(Outbound& outbound);
    void dismiss(Outbound& outbound) noexcept;
    // The route to the worker of that queue pair, or to the first for `to_first`. Null if its process is not there.
    Outbound* open_route(std::uint32_t qpn, bool to_first);
    // The peer at that node has been met, or has gone.
    void on_met(std::uint32_t node, NodeRecords* records) noexcept;
    void on_gone(std::uint32_t node) noexcept { lanes_[node].reset(); }

private:
    friend LocalLink;

    // The routes to one node.
    struct Lanes {
        NodeRecords* records = nullptr;  // Until we have them, everything takes the first route that was opened.
        Outbound* first = nullptr;
        std::array<Outbound*, max_workers> to_worker{};
    };
    // For a sender that needs a new channel while all workers cannot be had.
    struct Postponement final : Route {
        explicit Postponement(Worker& of) noexcept : worker(of) {}
        virtual ~Postponement() = default;
        SendStatus transmit(Transfer& transfer) noexcept override {
            worker.run_later(transfer.sender);
            return SendStatus::when_roomy;
        }
        Worker& worker;
    };
    struct Multicast final : Route {
        explicit Multicast(ShmLink& of) noexcept : link(of) {}
        virtual ~Multicast() = default;
        SendStatus transmit(Transfer& transfer) noexcept override;
        ShmLink& link;
    };

    [[nodiscard]] Outbound* find_route(std::uint32_t qpn, bool to_first) const noexcept;
    Route* route_to(std::uint32_t qpn, bool to_first) noexcept;
    [[gnu::noinline]] bool take_news() noexcept;
    bool await_proxy() noexcept;
    [[gnu::noinline]] bool attend_all(PollMode mode) noexcept;
    [[gnu::noinline]] bool serve_all(PollMode mode) noexcept;
    void watch() noexcept;

    WorkerRecord& record_;
    ActiveSet<Outbound> active_outbounds_;
    ActiveSet<Inbound> active_inbounds_;
    Worker& worker_;
    Node& node_;
    std::uint32_t next_inbound_ = 0;
    std::uint32_t outbound_count_ = 0;
    std::unordered_multimap<std::uint32_t, Inbound*> inbounds_;  // By node.
    std::array<std::unique_ptr<Lanes>, node_count> lanes_;
    Postponement postponement_{worker_};
    Multicast multicast_{*this};
    Timer watch_;
    Mapping proxy_log_{WorkerRecord::log_capacity * sizeof(ProxyEntry)};
};

}  // namespace anyverbs::nic::shm
