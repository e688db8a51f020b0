#include "soak/sender.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace anyverbs::soak {
namespace {

ibv_wc_opcode completes_as(const Operation& operation, Type type) {
    if (operation.is_send()) return IBV_WC_SEND;
    if (operation.is_write()) return IBV_WC_RDMA_WRITE;
    if (operation.is_read()) return type == Type::srd ? IBV_WC_SEND : IBV_WC_RDMA_READ;
    return operation.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD;
}

}  // namespace

Sender::Sender(Lane& lane, unsigned end, Connection& connection, Tally& tally)
    : lane_(lane),
      plan_(lane.plan),
      end_(end),
      connection_(connection),
      tally_(tally),
      peers_window_(plan_),
      flights_(plan_.depth),
      busy_until_(plan_.depth + 1) {}

bool Sender::post_until(std::uint32_t limit) {
    End& own = lane_.ends.at(end_);
    const std::uint32_t heard = std::max(lane_.ends.at(1 - end_).heard.load(), written_off_);
    const std::uint32_t first = posted_;
    while (!failed_ && posted_ < limit && posted_ - retired_ < plan_.depth) {
        const Operation operation = plan_.operation(end_, posted_);
        if (operation.takes_receive() && plan_.credits && messages_ - heard >= plan_.receives) break;
        // SRD keeps no order at all. On the others only a read can be overtaken, which a fence prevents.
        std::uint32_t& busy_until = busy_until_[operation.cell];
        const bool clashes = !operation.is_send() && busy_until > retired_;
        if (clashes && !plan_.ordered()) break;
        if (plan_.ordered() ? operation.is_read() : !operation.is_send()) busy_until = posted_ + 1;

        std::uint8_t* const buffer = connection_.buffer(posted_).data();
        if (!operation.fetches()) std::memcpy(buffer, operation.payload, operation.length);
        flight(posted_) = {operation};
        // Pairs with the load in Session::close(), which comes after the NIC has carried the operation out.
        own.posted.store(++posted_, std::memory_order_release);
        if (operation.signalled) signalled_ = posted_;
        if (operation.takes_receive()) ++messages_;
        connection_.post(operation, clashes && !operation.is_read());
        if (operation.is_inline) std::memset(buffer, 0, operation.length);
    }
    return posted_ != first;
}

void Sender::complete(const ibv_wc& completion) {
    const auto index = static_cast<std::uint32_t>(completion.wr_id);
    if (index < retired_ || index >= posted_ || flight(index).completed)
        violation("operation " + std::to_string(index) + " completed twice, or was never posted");
    Flight& done = flight(index);
    done.completed = true;
    done.successful = completion.status == IBV_WC_SUCCESS;
    if (!done.successful && !lane_.disturbed) violation(done.operation, ibv_wc_status_str(completion.status));
    if (done.successful && (!done.operation.signalled || completion.opcode != completes_as(done.operation, plan_.type)))
        violation(done.operation, "a completion with opcode " + std::to_string(completion.opcode) + " was not due");
    if (plan_.ordered()) {
        if (failed_ && completion.status != IBV_WC_WR_FLUSH_ERR) violation(done.operation, "it ran after an error");
        for (std::uint32_t earlier = retired_; earlier != index; ++earlier) {
            Flight& passed = flight(earlier);
            if (passed.operation.signalled || failed_) violation(passed.operation, "its completion is lost");
            passed.completed = passed.successful = true;
        }
    }
    failed_ |= !done.successful;
    for (; retired_ != posted_ && flight(retired_).completed; ++retired_) retire(flight(retired_));
}

void Sender::retire(const Flight& oldest) {
    const Operation& operation = oldest.operation;
    const test::Bytes buffer = connection_.buffer(operation.index);
    if (!is_clear(buffer.subspan(operation.length, Connection::margin))) violation(operation, "its buffer was overrun");
    if (oldest.successful) {
        if (operation.fetches()) {
            const std::string wrong = difference(buffer, peers_window_.under(operation));
            if (!wrong.empty()) violation(operation, "in what it fetched, " + wrong);
        }
        peers_window_.apply(operation);
        if (succeeded_ == operation.index) ++succeeded_;
        ++untallied_.at(static_cast<std::size_t>(route_of(operation)));
        untallied_bytes_ += operation.length;
    } else {
        ++tally_.failed;
    }
    // If the NIC reads the buffer after this completion, the peer finds zeros.
    std::memset(buffer.data(), 0, operation.length);
}

Route Sender::route_of(const Operation& operation) const {
    if (plan_.path != Path::one_host) return plan_.on_wire() ? Route::wire : Route::simulated;
    if (operation.takes_receive()) return Route::ring;
    const unsigned own = lane_.ends.at(end_).post;
    const unsigned peer = lane_.ends.at(1 - end_).post;
    if (plan_.dma_buf.at(1 - end_)) return Route::nic_thread;
    if (plan_.shareable.at(1 - end_) || own == peer) return Route::mapped;
    const bool direct = posts.at(own).direct_copy && posts.at(peer).direct_copy && !operation.is_atomic();
    return direct ? Route::cross_memory : Route::nic_thread;
}

void Sender::publish() {
    if (untallied_bytes_ == 0) return;
    lane_.ends.at(end_).succeeded = succeeded_;
    tally_.bytes += std::exchange(untallied_bytes_, 0);
    const std::uint32_t count = std::accumulate(untallied_.begin(), untallied_.end(), 0U);
    for (std::size_t trait = 0; trait < trait_names.size(); ++trait) {
        const bool is_yet_to_come = Trait(trait) == Trait::group && !connection_.has_joined();
        if (plan_.has(Trait(trait)) && !is_yet_to_come) tally_.operations_with.at(trait) += count;
    }
    auto& by_route = tally_.operations.at(static_cast<std::size_t>(plan_.type));
    for (std::size_t route = 0; route < untallied_.size(); ++route) {
        if (untallied_.at(route) != 0) by_route.at(route) += std::exchange(untallied_.at(route), 0);
    }
}

}  // namespace anyverbs::soak
