// What an Endpoint adds to hand-written verbs, in time for each operation and in memory for each peer.
#include <infiniband/mlx5dv.h>
#include <malloc.h>

#include <array>

#include "anyverbs/anyverbs.hpp"
#include "support.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::size_t window = 16;
constexpr std::size_t burst = 50 * window;
constexpr std::uint32_t size = 8;

// Each side posts receives and 8-byte sends to itself, one to a call, and polls for a window of them. In one thread no
// cache line travels, so the difference is not lost in that time.
class ByHand {
public:
    ByHand(const ProtectionDomain& domain, Transport transport) : completions_(domain.device()) {
        const bool is_dc = transport == Transport::dc_target;
        sender_ = QueuePair(domain, completions_, {.transport = is_dc ? Transport::dc_initiator : transport});
        if (is_dc) {
            receives_ = SharedReceiveQueue(domain);
            target_ = QueuePair(domain, completions_, {.transport = transport, .shared_receives = &receives_});
            builders_ = verbs_function<decltype(ibv_qp_to_qp_ex)>("ibv_qp_to_qp_ex")(sender_.raw());
            mlx5_ = verbs_function<decltype(mlx5dv_qp_ex_from_ibv_qp_ex)>("mlx5dv_qp_ex_from_ibv_qp_ex")(builders_);
        }
        self_ = AddressHandle(domain, (is_dc ? target_ : sender_).address());
        header_ = transport == Transport::ud ? sizeof(ibv_grh) : 0;
    }

    [[gnu::noinline]] void run(const Slice& memory) {
        ibv_sge from{memory.address, size, memory.key};
        ibv_sge into{memory.address + 64, size + header_, memory.key};
        ibv_recv_wr receive{.sg_list = &into, .num_sge = 1};
        ibv_send_wr send{.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
        send.wr.ud = {self_.raw(), self_.number(), static_cast<std::uint32_t>(self_.key())};
        for (std::size_t i = 0; i < burst; ++i) {
            ibv_recv_wr* unreceived;
            ibv_send_wr* unsent;
            if (mlx5_ != nullptr) {
                require(ibv_post_srq_recv(receives_.raw(), &receive, &unreceived) == 0, "ibv_post_srq_recv");
                ibv_wr_start(builders_);
                builders_->wr_flags = IBV_SEND_SIGNALED;
                ibv_wr_send(builders_);
                mlx5dv_wr_set_dc_addr(mlx5_, self_.raw(), self_.number(), self_.key());
                ibv_wr_set_sge(builders_, from.lkey, from.addr, from.length);
                require(ibv_wr_complete(builders_) == 0, "ibv_wr_complete");
            } else {
                require(ibv_post_recv(sender_.raw(), &receive, &unreceived) == 0, "ibv_post_recv");
                require(ibv_post_send(sender_.raw(), &send, &unsent) == 0, "ibv_post_send");
            }
            if ((i + 1) % window != 0) continue;
            std::array<ibv_wc, 2 * window> ended;
            for (std::size_t count = 0; count < ended.size();) {
                const int taken =
                    ibv_poll_cq(completions_.raw(), static_cast<int>(ended.size() - count), &ended[count]);
                require(taken >= 0, "ibv_poll_cq");
                count += taken;
            }
            for (const ibv_wc& one : ended) require(one.status == IBV_WC_SUCCESS, "ibv_poll_cq");
        }
    }

private:
    CompletionQueue completions_;
    SharedReceiveQueue receives_;
    QueuePair sender_;
    QueuePair target_;
    AddressHandle self_;
    ibv_qp_ex* builders_ = nullptr;
    mlx5dv_qp_ex* mlx5_ = nullptr;
    std::uint32_t header_ = 0;
};

[[gnu::noinline]] void run_endpoint(Endpoint& endpoint, Peer self, const Slice& memory) {
    const Slice from = memory.slice(0, size);
    const Slice into = memory.slice(64, size);
    std::array<OperationContext, 2 * window> contexts;
    std::array<EndpointEvent, 2 * window> ended;
    for (std::size_t i = 0; i < burst; ++i) {
        OperationContext* two = &contexts[2 * (i % window)];
        require(endpoint.receive(into, two) && endpoint.send(self, from, {.context = two + 1}), "post");
        if ((i + 1) % window != 0) continue;
        for (std::size_t count = 0; count < ended.size();) count += endpoint.poll(std::span(ended).subspan(count));
        for (const EndpointEvent& one : ended) require(one.ok(), "poll");
    }
}

void compare_time(const ProtectionDomain& domain, EndpointType type, bool names_senders, int bursts) {
    const MemoryRegion region = MemoryRegion::allocate(domain, 4096);
    AddressTable table(domain, type);
    Endpoint endpoint(table, {.names_senders = names_senders});
    const Peer self = table.insert(endpoint.address());
    ByHand by_hand(domain, endpoint.limits().transport);
    std::vector<double> added;
    std::vector<double> raw;
    for (int i = 0; i < bursts; ++i) {
        raw.push_back(seconds_of([&] { by_hand.run(region); }));
        added.push_back(seconds_of([&] { run_endpoint(endpoint, self, region); }) - raw.back());
    }
    report("verbs_ns", median(raw) * 1e9 / (2 * burst));
    report("added_ns", median(added) * 1e9 / (2 * burst));
}

double heap_bytes() {
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<double>(heap.uordblks + heap.hblkhd);
}

// The worst case: each peer is behind a port of its own. What the verbs library takes for a handle is left out.
void measure_peers(const ProtectionDomain& domain) {
    constexpr std::uint16_t count = 10'000;
    AddressTable table(domain);
    const Endpoint endpoint(table);
    EndpointAddress address = endpoint.address();
    const double empty = heap_bytes();
    for (address.lid = 1; address.lid <= count; ++address.lid) table.insert(address);
    const double full = heap_bytes();

    std::vector<ibv_ah*> handles(count);
    ibv_ah_attr route{.dlid = address.lid, .port_num = 1};
    const auto create = verbs_function<decltype(ibv_create_ah)>("ibv_create_ah");
    const double without_handles = heap_bytes();
    for (ibv_ah*& handle : handles) require((handle = create(domain.raw(), &route)) != nullptr, "ibv_create_ah");
    const double of_handles = heap_bytes() - without_handles;
    for (ibv_ah* handle : handles) verbs_function<decltype(ibv_destroy_ah)>("ibv_destroy_ah")(handle);
    report("bytes_per_peer", (full - empty - of_handles) / count);
    report("bytes_per_handle", of_handles / count);
}

void run(std::string_view mode, std::string_view senders, int bursts) {
    if (mode == "peers") return measure_peers(ProtectionDomain(Device::open()));
    if ((mode != "reliable" && mode != "datagram") || (senders != "named" && senders != "unnamed") || bursts < 1) {
        throw std::invalid_argument("usage: endpoint-overhead peers | reliable|datagram named|unnamed [BURSTS]");
    }
    compare_time(ProtectionDomain(Device::open()), mode == "reliable" ? EndpointType::reliable : EndpointType::datagram,
                 senders == "named", bursts);
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] {
        anyverbs::bench::run(argc > 1 ? argv[1] : "", argc > 2 ? argv[2] : "", argc > 3 ? std::stoi(argv[3]) : 1001);
    });
}
