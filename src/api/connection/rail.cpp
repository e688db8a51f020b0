#include "api/connection/rail.hpp"

#include <bit>
#include <random>

#include "anyverbs/vendors/efa.hpp"
#include "api/node.hpp"

namespace anyverbs::detail {

using protocol::receive_slots;
using protocol::slot_size;

namespace {

constexpr QueuePairOptions depths{.send_depth = Rail::send_depth, .receive_depth = receive_slots, .inline_size = 96};

std::uint32_t longest_operation_of(const Device& device, std::uint8_t port) {
    constexpr std::uint32_t most = 16 << 20;  // So that even a slow link is not silent for long.
    if (!efa::is_supported(device)) return std::min(device.port(port).max_msg_sz, most);
    const efa::Capabilities can = efa::capabilities(device);
    if (!can.read) fail("Connection", EOPNOTSUPP, "{} has no RDMA read. Use an Endpoint", device.info().name);
    return std::min(can.max_rdma_size, most);
}

MemoryRegion make_memory(const ProtectionDomain& domain, std::size_t size, Access access) {
    const std::shared_ptr<std::byte[]> block(new std::byte[size]);
    return {domain, {block.get(), size}, access, block};
}

}  // namespace

MemoryRegion make_slots(const ProtectionDomain& domain, std::size_t count) {
    return make_memory(domain, count * slot_size, Access::local_write);
}

std::uint8_t ack_timeout_within(Timeout time) {
    constexpr std::uint8_t usual = 17;
    constexpr std::uint64_t eight_shortest_ns = std::uint64_t{8} * 4096;
    if (time == forever) return usual;
    // A card waits this long after each lost packet, so it is kept to seconds.
    return static_cast<std::uint8_t>(std::clamp<int>(std::bit_width(time.count() / eight_shortest_ns) - 1, 1, 20));
}

Rail::Rail(Device device, std::uint8_t port, const Descriptor& poller)
    : poller_(poller.get()),
      device_(std::move(device)),
      is_srd_(efa::is_supported(device_)),
      longest_operation_(longest_operation_of(device_, port)),
      channel_(device_),
      completions_(device_, {.depth = send_depth + receive_slots, .channel = &channel_}),
      path_{.port = port} {
    add_source(poller, channel_.descriptor(), this);
    completions_.arm();
}

Rail::Rail(cm::Id& id, const Descriptor& poller) : Rail(id.device(), id.raw()->port_num, poller) {
    pair_ = &id.create_queue_pair(depths, nullptr, &completions_, &completions_);
    prepare(id.domain());
}

Rail::Rail(const ProtectionDomain& domain, std::uint8_t port, std::uint8_t ack_timeout, const Descriptor& poller)
    : Rail(domain.device(), port, poller) {
    QueuePairOptions options = depths;
    options.path = path_;
    options.ack_timeout = ack_timeout;
    if (is_srd_) {
        options.transport = Transport::srd;
        options.inline_size = std::min(efa::capabilities(device_).max_inline_size, 32U);
        options.key = std::random_device()() & INT32_MAX;  // It tells us from an earlier holder of the number.
    }
    own_pair_ = QueuePair(domain, completions_, options);
    probed_ = make_memory(domain, 1, Access::remote_read);
    probed_.as()[0] = {};
    prepare(domain);
}

void Rail::prepare(const ProtectionDomain& domain) {
    domain_ = owner_of<ProtectionDomain>(share<DomainNode>(domain));
    number_ = pair_->number();
    inline_size_ = pair_->options().inline_size;
    memory_ = make_memory(domain, (receive_slots + control_slots) * slot_size + 1, Access::local_write);
    for (std::uint32_t slot = 0; slot != receive_slots; ++slot) post_receive(slot);
}

void Rail::join(const Card& peer) {
    if (is_srd_) {
        peer_ = AddressHandle(domain_, peer.address, path_);
    } else {
        own_pair_.connect(peer.address);
    }
    peer_probed_ = peer.probed.slice(0, 1);
}

void Rail::stage(const Work& work) {
    Work& own = staged_.emplace_back(work);
    if (is_srd_) own.to(peer_);
    ++in_flight_;
}

void Rail::ring() {
    if (staged_.empty()) return;
    const Posted posted = has_failed_ ? Posted{0, EIO} : pair_->post(staged_);
    if (!posted) note_refusal(staged_.size() - posted.count);
    staged_.clear();
}

void Rail::send(const Slice& packet, std::uint64_t id) {
    Work work = Work::send(packet);
    work.id(id).inlined(packet.length <= inline_size_);
    if (is_srd_) work.to(peer_);
    ++in_flight_;
    if (has_failed_ || !pair_->post(work)) note_refusal(1);
}

void Rail::stage_probe() {
    stage(Work::read(memory_.slice(memory_.size() - 1, peer_probed_.length), peer_probed_).id(tag(Purpose::probe)));
}

void Rail::send_control(const protocol::Header& header, Bytes body) {
    const auto slot = static_cast<std::uint32_t>(std::countr_zero(free_controls_));
    free_controls_ &= ~(1U << slot);
    const std::span packet =
        memory_.as().subspan((receive_slots + slot) * slot_size, protocol::Header::size + body.size());
    header.put(packet.data());
    copy_bytes(body, packet.data() + protocol::Header::size);
    send(memory_.slice(packet),
         tag(header.kind == protocol::Kind::goodbye ? Purpose::goodbye : Purpose::control, slot));
}

void Rail::post_receive(std::uint32_t slot) {
    if (has_failed_) return;
    if (!pair_->post(Receive(memory_.slice(slot * slot_size, slot_size), tag(Purpose::receive, slot)))) note_refusal(0);
}

// Our requests are sound, so the queue pair has failed, and this device refuses what another would flush.
void Rail::note_refusal(std::size_t count) noexcept {
    take_cause();
    in_flight_ -= count;
    has_failed_ = true;
}

std::size_t Rail::poll(std::span<Completion> into) noexcept {
    const int found = completions_.poll(into);
    if (found == 0) return 0;
    if (found < 0) return note_refusal(0), 0;
    silent_ticks = 0;
    for (const Completion& completion : into.first(found)) {
        const Purpose purpose = purpose_of(completion);
        if (purpose != Purpose::receive) --in_flight_;
        if (purpose == Purpose::control || purpose == Purpose::goodbye) free_controls_ |= 1U << value_of(completion);
    }
    return found;
}

void Rail::stop() noexcept {
    has_failed_ = true;
    if (!*pair_) return;
    before_waiting();
    ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
    if (chosen_table()->ibv_modify_qp(pair_->raw(), &attributes, IBV_QP_STATE) != 0) in_flight_ = 0;
    take_cause();
}

void Rail::close() noexcept {
    pair_->close();
    in_flight_ = 0;
}

// The queue is always either armed, or has one event waiting.
void Rail::take_event() try {
    if (channel_.try_next_event() != nullptr) completions_.arm();
} catch (const Error&) {
    // The channel of a card that has been removed stays ready for ever.
    epoll_ctl(poller_, EPOLL_CTL_DEL, channel_.descriptor(), nullptr);
    has_failed_ = true;
}

}  // namespace anyverbs::detail
