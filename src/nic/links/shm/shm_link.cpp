#include "nic/links/shm/shm_link.hpp"

#include <bit>
#include <bitset>
#include <utility>

#include "nic/links/shm/node.hpp"

namespace anyverbs::nic {

namespace shm {
namespace {

constexpr std::uint64_t watch_interval_ns = 20'000'000;
constexpr std::uint64_t longest_proxy_turn_ns = 1'000'000'000;
constexpr std::size_t kept_when_idle = 16;

}  // namespace

ShmLink::ShmLink(Node& node, Worker& worker)
    : record_(node.directory().workers[worker.index]),
      worker_(worker),
      node_(node),
      watch_(worker.timers, [this] { watch(); }) {
    record_.log_address = address_of(proxy_log_.as());
}

Route* ShmLink::route(const QpContext& from, const Path& /*path*/, std::uint32_t qpn) noexcept {
    // The first worker has every XRC queue, and every member of a multicast group.
    return rarely(qpn == multicast_qpn) ? &multicast_ : route_to(qpn, from.transport() == TransportType::xrc);
}

inline Outbound* ShmLink::find_route(std::uint32_t qpn, bool to_first) const noexcept {
    const Lanes* lanes = lanes_[node_of(qpn)].get();
    if (rarely(lanes == nullptr || lanes->records == nullptr)) return nullptr;
    return lanes
        ->to_worker[to_first ? 0
                             : lanes->records->queue_pairs[index_of(qpn)].worker.load(std::memory_order_relaxed) %
                                   max_workers];
}

Route* ShmLink::route_to(std::uint32_t qpn, bool to_first) noexcept {
    if (Outbound* known = find_route(qpn, to_first)) return known;
    if (const Lanes* lanes = lanes_[node_of(qpn)].get(); lanes != nullptr && lanes->records == nullptr)
        return lanes->first;
    const Exclusive all(worker_.core, std::try_to_lock);
    if (!all) return &postponement_;
    try {
        return open_route(qpn, to_first);
    } catch (const std::exception& error) {
        complain(error.what());
        return nullptr;
    }
}

Outbound* ShmLink::open_route(std::uint32_t qpn, bool to_first) {
    std::unique_ptr<Lanes>& lanes = lanes_[node_of(qpn)];
    if (lanes && lanes->records == nullptr) return lanes->first;
    if (Outbound* known = find_route(qpn, to_first)) return known;
    auto fresh = lanes ? nullptr : std::make_unique<Lanes>();
    Outgoing* connection = node_.connect(node_of(qpn));
    if (connection == nullptr) return nullptr;
    Outbound& outbound = node_.open_channel(*connection, *this, to_first ? 0 : qpn);
    if (fresh) {
        fresh->first = &outbound;
        lanes = std::move(fresh);
    }
    lanes->records = connection->records;
    if (lanes->records != nullptr) lanes->to_worker[outbound.lane()] = &outbound;
    return &outbound;
}

void ShmLink::on_met(std::uint32_t node, NodeRecords* records) noexcept {
    if (Lanes* lanes = lanes_[node].get()) {
        lanes->records = records;
        lanes->to_worker[lanes->first->lane()] = lanes->first;
    }
}

// A multicast goes to all members or, for now, to none.
SendStatus ShmLink::Multicast::transmit(Transfer& transfer) noexcept {
    const std::bitset<node_count> nodes = link.node_.members_of(transfer.request.group);
    for (const bool sending : {false, true}) {
        for (std::uint32_t node = 0; node != node_count; ++node) {
            Route* route = nodes[node] ? link.route_to(number_at(node), true) : nullptr;
            if (route == nullptr) continue;
            if (route == &link.postponement_) return route->transmit(transfer);
            if (!sending && static_cast<Outbound*>(route)->holds_back(transfer)) return SendStatus::when_roomy;
            if (sending && route->transmit(transfer) == SendStatus::faulted) return SendStatus::faulted;
        }
    }
    return SendStatus::finished;
}

bool ShmLink::take_news() noexcept {
    const std::uint32_t news = record_.news.exchange(0);
    for (std::uint32_t words = news & ~WorkerRecord::proxy_news; words != 0; words &= words - 1) {
        const auto word = static_cast<std::uint32_t>(std::countr_zero(words));
        for (std::uint64_t bits = record_.arrivals[word].exchange(0); bits != 0; bits &= bits - 1) {
            for (auto [entry, end] = inbounds_.equal_range(word * 64 + std::countr_zero(bits)); entry != end; ++entry)
                entry->second->wake_up();
        }
    }
    if ((news & WorkerRecord::proxy_news) == 0) return true;
    // What has completed for its sender must be found by this poll, so it waits for the turn of a proxy to end.
    for (int tries = 0; !replay_proxy_log(worker_, false);) {
        if (await_proxy() || ++tries < 2) continue;
        record_.news |= WorkerRecord::proxy_news;  // The log needs all workers.
        break;
    }
    return true;
}

// False if none was at work, or if it is stopped and cannot be cancelled.
bool ShmLink::await_proxy() noexcept {
    if (!has_active_proxy(worker_)) return false;
    record_.is_back = true;
    const std::uint64_t deadline = now_ns() + longest_proxy_turn_ns;
    bool is_over = false;
    wait_for([&] { return (is_over = !has_active_proxy(worker_)) || now_ns() > deadline; });
    return is_over;
}

bool ShmLink::attend_all(PollMode mode) noexcept {
    bool busy = false;
    for (std::size_t index = 0; index < active_outbounds_.size();) {
        Outbound& outbound = active_outbounds_[index];
        busy |= outbound.progress(mode);
        if (active_outbounds_.size() > kept_when_idle && outbound.is_idle()) {
            outbound.deactivate();
        } else {
            ++index;
        }
    }
    return busy;
}

// Those that a turn has no bytes left for go first in the next.
bool ShmLink::serve_all(PollMode mode) noexcept {
    bool busy = false;
    const std::uint64_t end = worker_.bytes_copied + max_segment;
    for (std::size_t left = active_inbounds_.size();
         left != 0 && active_inbounds_.size() != 0 && worker_.bytes_copied < end; --left) {
        if (next_inbound_ == 0 || next_inbound_ > active_inbounds_.size()) next_inbound_ = active_inbounds_.size();
        // Downwards, since one that leaves is replaced by the last.
        busy |= active_inbounds_[--next_inbound_].progress(mode);
    }
    return busy;
}

void ShmLink::activate(Outbound& outbound) noexcept {
    active_outbounds_.add(outbound);
    if (!watch_.running()) watch_.start(watch_interval_ns);
}

void ShmLink::watch() noexcept {
    watch_.start(watch_interval_ns);
    for (std::size_t index = active_outbounds_.size(); index-- != 0;) {
        if (index < active_outbounds_.size()) active_outbounds_[index].watch();
    }
    if (active_outbounds_.size() == 0) watch_.cancel();
}

bool ShmLink::revoke(const Revoked& revoked) noexcept {
    bool over = true;
    for (std::size_t index = 0; index < active_outbounds_.size(); ++index)
        over &= active_outbounds_[index].revoke(revoked);
    // Pairs with the fence in Hazard(): either the peer sees what we have closed, or we see its hazard.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (const auto& [node, inbound] : inbounds_) over &= inbound->revoke(revoked);
    return over;
}

bool ShmLink::recall(std::uint32_t qpn, std::uint64_t since_ns) noexcept {
    bool over = true;
    for (std::size_t index = 0; index < active_outbounds_.size(); ++index)
        over &= active_outbounds_[index].recall(qpn, since_ns);
    return over;
}

void ShmLink::join(const ibv_gid& group) { ++node_.directory().members_of(group); }

void ShmLink::leave(const ibv_gid& group) noexcept { --node_.directory().members_of(group); }

void ShmLink::enrol(Inbound& inbound) {
    active_inbounds_.make_room_for(inbounds_.size() + 1);
    inbounds_.emplace(inbound.node(), &inbound);
    active_inbounds_.add(inbound);
}

void ShmLink::dismiss(Inbound& inbound) noexcept {
    active_inbounds_.remove(inbound);
    const auto [first, end] = inbounds_.equal_range(inbound.node());
    inbounds_.erase(std::find_if(first, end, [&](const auto& entry) { return entry.second == &inbound; }));
}

void ShmLink::enrol(Outbound& /*outbound*/) { active_outbounds_.make_room_for(++outbound_count_); }

void ShmLink::dismiss(Outbound& outbound) noexcept {
    active_outbounds_.remove(outbound);
    --outbound_count_;
}

}  // namespace shm

bool LocalLink::poll(PollMode mode) noexcept {
    auto& link = static_cast<shm::ShmLink&>(*this);
    bool busy = rarely(link.record_.news.load(std::memory_order_relaxed) != 0) && link.take_news();
    if (const std::size_t count = link.active_outbounds_.size(); count != 0)
        busy |= rarely(count != 1) ? link.attend_all(mode) : link.active_outbounds_[0].progress(mode);
    return (rarely(link.active_inbounds_.size() != 1) ? link.serve_all(mode)
                                                      : link.active_inbounds_[0].progress(mode)) ||
           busy;
}

LocalRoute* LocalLink::known_route_to(std::uint32_t qpn) const noexcept {
    return static_cast<const shm::ShmLink&>(*this).find_route(qpn, false);
}

bool LocalLink::may_outnumber(std::uint32_t receives) const noexcept {
    const auto& link = static_cast<const shm::ShmLink&>(*this);
    return rarely(link.active_inbounds_.size() != 1) ||
           rarely(link.record_.news.load(std::memory_order_relaxed) != 0) ||
           (receives < shm::Channel::slot_count && rarely(link.active_inbounds_[0].has_more_than(receives)));
}

// If all channels together have more, some channel has more than its share.
bool LocalLink::outnumbers(std::uint32_t receives) noexcept {
    auto& link = static_cast<shm::ShmLink&>(*this);
    if (link.record_.news.load(std::memory_order_relaxed) != 0) link.take_news();
    const auto count = static_cast<std::uint32_t>(link.active_inbounds_.size());
    bool more = false;
    for (std::size_t index = 0; index < count && !more; ++index)
        more = link.active_inbounds_[index].has_more_than(receives / count);
    // Programs post a receive just after the send that it will answer, and a card's round trip leaves them the time.
    for (std::size_t index = 0; index < link.active_outbounds_.size() && more; ++index)
        more = !link.active_outbounds_[index].has_just_sent();
    return more;
}

void LocalLink::after_proxy() noexcept {
    auto& link = static_cast<shm::ShmLink&>(*this);
    for (std::size_t index = link.active_inbounds_.size(); index-- != 0;) link.active_inbounds_[index].after_proxy();
}

}  // namespace anyverbs::nic
