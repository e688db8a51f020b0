#include "simulation.hpp"

#include <fcntl.h>
#include <infiniband/efadv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "nic/assembly/nic.hpp"
#include "nic/links/roce/icrc.hpp"
#include "nic/links/roce/roce_link.hpp"
#include "nic/links/roce/steering.hpp"

namespace anyverbs::simulation {
namespace {

using namespace nic::roce;

constexpr std::uint64_t one_way_ns = 20'000;
constexpr std::uint32_t seat = 5;

template <class T>
T* made(T* object) {
    if (object == nullptr) throw std::runtime_error(std::strerror(errno));
    return object;
}

void done(int error) {
    if (error != 0) throw std::runtime_error(std::strerror(error));
}

nic::Worker& worker() { return nic::Nic::obtain().core.workers.first(); }

ibv_gid near_host() { return nic::mapped_gid(htobe32(0x7f000001)); }

ibv_ah_attr far_address() {
    return {.grh = {.dgid = Network::far_host(), .hop_limit = 64}, .is_global = 1, .port_num = 1};
}

// They stay open, since closing the last context would stop the link.
ibv_context* context_for(bool on_efa) {
    Network::get();
    static ibv_device** const devices = made(ibv_get_device_list(nullptr));
    static ibv_context* const mlx5 = made(ibv_open_device(devices[0]));
    static ibv_context* const efa = made(ibv_open_device(devices[1]));
    return on_efa ? efa : mlx5;
}

}  // namespace

Network& Network::get() {
    static Network* const network = [] {
        setenv("ANYVERBS_FABRIC", ("simulation-" + std::to_string(getpid())).c_str(), 1);
        setenv("ANYVERBS_NIC", "mlx5,efa", 1);
        setenv("ANYVERBS_NET", "lo", 1);
        setenv("ANYVERBS_ALLOW", "192.0.2.0/24", 1);
        auto* medium = new Network;
        nic::Nic::obtain().open_medium = [medium](nic::Worker&) {
            return SeatedMedium{std::unique_ptr<Medium>(medium), seat};
        };
        nic::Nic::obtain().find_neighbour = [](const settings::Interface&, const ibv_gid&) -> std::uint8_t {
            return 64;
        };
        return medium;
    }();
    return *network;
}

ibv_gid Network::far_host() { return nic::mapped_gid(htobe32(0xc0000201)); }

decltype(nic::Counters::wire) Network::counters() {
    const nic::Guard guard(worker());
    return worker().counters.wire;
}

void Network::reset(const Weather& weather, std::uint64_t seed) {
    const nic::Guard guard(worker());
    weather_ = weather;
    random_.seed(seed);
    under_way_.clear();
    tap_ = nullptr;
    worker().counters = {};
}

void Network::set_tap(std::function<bool(std::span<const std::byte>)> tap) {
    const nic::Guard guard(worker());
    tap_ = std::move(tap);
}

void Network::send(std::span<const Burst> bursts) noexcept {
    for (const Burst& burst : bursts) {
        last_hop_limit_ = burst.addresses.hop_limit;
        for (std::size_t at = 0; at < burst.bytes.size(); at += burst.packet_size) {
            const auto packet =
                burst.bytes.subspan(at, std::min<std::size_t>(burst.packet_size, burst.bytes.size() - at) - icrc_size);
            if ((tap_ && !tap_(packet)) || happens(weather_.loss)) continue;
            do {
                const std::uint64_t delay = happens(weather_.delay) ? random_() % (10 * one_way_ns) : 0;
                under_way_.emplace(now_ + one_way_ns + weather_.distance_ns + delay,
                                   Bytes(packet.begin(), packet.end()));
            } while (happens(weather_.duplication));
        }
    }
}

bool Network::run(std::uint64_t longest_ns, const std::function<bool()>& done) {
    for (const std::uint64_t end = now_ + longest_ns; !done();) {
        std::unique_lock lock(worker());
        const std::uint64_t next = std::min(alarm_, under_way_.empty() ? UINT64_MAX : under_way_.begin()->first);
        now_ = std::clamp(next, now_, end);
        if (next > end) return false;
        // As the link does, it takes what has arrived before it heeds its alarm.
        if (under_way_.empty() || under_way_.begin()->first > now_) {
            alarm_ = UINT64_MAX;
            client_->on_alarm();
        } else {
            const auto entry = under_way_.extract(under_way_.begin());
            lock.unlock();
            inject(entry.mapped());
        }
    }
    return true;
}

// As another card would: with an IPv4 id that the receiver is not told.
void Network::inject(std::span<const std::byte> packet, const ibv_gid& from) {
    Bytes sealed(packet.begin(), packet.end());
    sealed.resize(packet.size() + icrc_size);
    if (packet.size() >= base_header)
        write_icrc({from, near_host(), 0xc123, static_cast<std::uint16_t>(now_ / 1000)}, sealed);
    inject_raw(sealed, from);
}

void Network::inject(const Packet& packet, const ibv_gid& from) {
    Bytes bytes(longest_headers + packet.length + 3);
    std::byte* payload = write_headers(packet, bytes.data());
    std::copy_n(packet.payload, packet.length, payload);
    inject({bytes.data(), payload + nic::round_up(packet.length, 4U)}, from);
}

void Network::inject_management(std::span<const std::byte> datagram) {
    inject({.transport = TransportType::ud,
            .kind = Kind::send,
            .destination = management_qpn,
            .source = management_qpn,
            .access_key = management_qkey,
            .length = static_cast<std::uint32_t>(std::min(datagram.size(), longest_payload)),
            .payload = datagram.data()});
}

void Network::inject_raw(std::span<const std::byte> packet, const ibv_gid& from) {
    const nic::Guard guard(worker());
    client_->on_burst({{near_host(), from}, 0xc123, static_cast<std::uint32_t>(packet.size()), packet});
    worker().catch_up();
}

std::unique_ptr<Medium::Mailbox> Network::open_mailbox(std::string_view name) {
    mailboxes_.emplace(name);
    return std::make_unique<Mailbox>();
}

bool Network::forward(std::string_view name, const Addresses& addresses, std::span<const std::byte> bytes) noexcept {
    if (mailboxes_.contains(name)) client_->on_forwarded(addresses, bytes);
    return mailboxes_.contains(name);
}

Pair::Pair(TransportType transport, const PairOptions& options, std::size_t region_size)
    : near(region_size),
      transport_(transport),
      far_(region_size + 2 * guard_size, guard),
      context_(context_for(transport == TransportType::srd || options.on_efa)),
      domain_(made(ibv_alloc_pd(context_))),
      completions_(
          made(ibv_create_cq(context_, static_cast<int>(4 * depth + options.more_sends), nullptr, nullptr, 0))),
      near_region_(made(ibv_reg_mr(domain_, near.data(), near.size(), IBV_ACCESS_LOCAL_WRITE))) {
    std::ranges::fill(far(), std::byte{});
    const int atomics = transport == TransportType::srd || options.on_efa ? 0 : IBV_ACCESS_REMOTE_ATOMIC;
    far_region_ = made(ibv_reg_mr(domain_, far().data(), near.size(),
                                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics));
    ibv_ah_attr address = far_address();
    address_ = made(ibv_create_ah(domain_, &address));
    if (transport == TransportType::xrc) {
        ibv_xrcd_init_attr wanted{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
        xrc_domain_ = made(ibv_open_xrcd(context_, &wanted));
    }
    if (transport == TransportType::xrc || transport == TransportType::dc) {
        ibv_srq_init_attr_ex wanted{
            .attr = {depth, 1},
            .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
            .srq_type = xrc_domain_ != nullptr ? IBV_SRQT_XRC : IBV_SRQT_BASIC,
            .pd = domain_,
            .xrcd = xrc_domain_,
            .cq = completions_};
        shared_queue_ = made(ibv_create_srq_ex(context_, &wanted));
        done(ibv_get_srq_num(shared_queue_, &shared_queue_number_));
    }
    sender = create(true, options);
    receiver = create(false, options);
    connect(receiver, sender, options);
    connect(sender, receiver, options);
}

Pair::~Pair() {
    ibv_destroy_qp(sender);
    ibv_destroy_qp(receiver);
    if (foreign_queue_ != nullptr) {
        ibv_pd* foreign = foreign_region_->pd;
        ibv_destroy_srq(foreign_queue_);
        ibv_dereg_mr(foreign_region_);
        ibv_dealloc_pd(foreign);
    }
    if (shared_queue_ != nullptr) ibv_destroy_srq(shared_queue_);
    if (xrc_domain_ != nullptr) ibv_close_xrcd(xrc_domain_);
    ibv_destroy_ah(address_);
    ibv_dereg_mr(far_region_);
    ibv_dereg_mr(near_region_);
    ibv_destroy_cq(completions_);
    ibv_dealloc_pd(domain_);
}

void Pair::post_foreign_read(std::uint64_t id) {
    ibv_pd* foreign = made(ibv_alloc_pd(context_));
    foreign_region_ = made(ibv_reg_mr(foreign, far().data(), guard_size, IBV_ACCESS_REMOTE_READ));
    ibv_srq_init_attr_ex wanted{
        .attr = {1, 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = foreign,
        .xrcd = xrc_domain_,
        .cq = completions_};
    foreign_queue_ = made(ibv_create_srq_ex(context_, &wanted));
    ibv_sge piece{nic::address_of(near.data()), guard_size, near_region_->lkey};
    ibv_send_wr read{.wr_id = id, .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_READ};
    read.wr.rdma = {nic::address_of(far().data()), foreign_region_->rkey};
    done(ibv_get_srq_num(foreign_queue_, &read.qp_type.xrc.remote_srqn));
    ibv_send_wr* refused = nullptr;
    done(ibv_post_send(sender, &read, &refused));
}

ibv_qp* Pair::create(bool sends, const PairOptions& options) {
    ibv_qp_init_attr_ex wanted{.send_cq = completions_,
                               .recv_cq = completions_,
                               .cap = {depth + options.more_sends, depth, 1, 1},
                               .qp_type = IBV_QPT_DRIVER,
                               .sq_sig_all = 1,
                               .comp_mask = IBV_QP_INIT_ATTR_PD,
                               .pd = domain_,
                               .xrcd = xrc_domain_};
    if (sends) wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    wanted.send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM;
    switch (transport_) {
        case TransportType::srd: {
            wanted.send_ops_flags |=
                IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
            efadv_qp_init_attr extras{};
            return made(efadv_create_qp_ex(context_, &wanted, &extras, sizeof extras));
        }
        case TransportType::dc: {
            wanted.srq = shared_queue_;
            wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 0;
            mlx5dv_qp_init_attr extras{
                MLX5DV_QP_INIT_ATTR_MASK_DC, 0, {sends ? MLX5DV_DCTYPE_DCI : MLX5DV_DCTYPE_DCT, {access_key}}};
            return made(mlx5dv_create_qp(context_, &wanted, &extras));
        }
        case TransportType::xrc:
            wanted.qp_type = sends ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV;
            wanted.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
            break;
        default:
            wanted.qp_type = transport_ == TransportType::rc   ? IBV_QPT_RC
                             : transport_ == TransportType::uc ? IBV_QPT_UC
                                                               : IBV_QPT_UD;
    }
    return made(ibv_create_qp_ex(context_, &wanted));
}

void Pair::connect(ibv_qp* qp, const ibv_qp* peer, const PairOptions& options) const {
    constexpr int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    constexpr int path = IBV_QP_AV | IBV_QP_PATH_MTU;
    constexpr int connection = path | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    std::array<int, 3> masks{IBV_QP_ACCESS_FLAGS, connection | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                             retries};
    if (transport_ == TransportType::uc) masks = {IBV_QP_ACCESS_FLAGS, connection, 0};
    if (transport_ == TransportType::ud || transport_ == TransportType::srd)
        masks = {IBV_QP_QKEY, 0, transport_ == TransportType::srd ? IBV_QP_RNR_RETRY : 0};
    if (transport_ == TransportType::dc && qp == sender) masks = {0, path, retries};
    if (transport_ == TransportType::dc && qp == receiver) masks[1] = path | IBV_QP_MIN_RNR_TIMER;
    masks[0] |= IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    masks[2] |= IBV_QP_SQ_PSN;

    ibv_qp_attr attributes{
        .path_mtu = options.mtu,
        .qkey = access_key,
        .rq_psn = options.psn,
        .sq_psn = options.psn,
        .dest_qp_num = peer->qp_num,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
        .ah_attr = far_address(),
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 1,
        .port_num = 1,
        .timeout = options.timeout,
        .retry_cnt = options.retries,
        .rnr_retry = options.rnr_retries};
    for (int step = 0; step < (qp == sender ? 3 : 2); ++step) {
        attributes.qp_state = static_cast<ibv_qp_state>(IBV_QPS_INIT + step);
        done(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | masks.at(step)));
    }
}

void Pair::post(ibv_wr_opcode opcode, std::uint64_t id, std::size_t from, std::size_t to, std::uint32_t length) {
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(sender);
    const std::uint64_t target = nic::address_of(far().data() + to);
    ibv_wr_start(qp);
    qp->wr_id = id;
    qp->wr_flags = 0;
    switch (opcode) {
        case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, far_region_->rkey, target); break;
        case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, far_region_->rkey, target, id); break;
        case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, far_region_->rkey, target); break;
        case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(qp, far_region_->rkey, target, id); break;
        default: ibv_wr_send_imm(qp, id);
    }
    ibv_wr_set_sge(qp, near_region_->lkey, nic::address_of(near.data() + from), length);
    if (transport_ == TransportType::xrc) ibv_wr_set_xrc_srqn(qp, shared_queue_number_);
    if (transport_ == TransportType::dc)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), address_, receiver->qp_num, access_key);
    if (transport_ >= TransportType::srd) ibv_wr_set_ud_addr(qp, address_, receiver->qp_num, access_key);
    done(ibv_wr_complete(qp));
}

void Pair::post_receive(std::uint64_t id, std::size_t offset, std::uint32_t length) {
    ibv_sge entry{nic::address_of(far().data() + offset), length, far_region_->lkey};
    ibv_recv_wr wr{id, nullptr, &entry, 1};
    ibv_recv_wr* refused = nullptr;
    done(shared_queue_ != nullptr ? ibv_post_srq_recv(shared_queue_, &wr, &refused)
                                  : ibv_post_recv(receiver, &wr, &refused));
}

void Pair::restart_receiver() {
    ibv_qp_attr reset{.qp_state = IBV_QPS_RESET};
    done(ibv_modify_qp(receiver, &reset, IBV_QP_STATE));
    connect(receiver, sender, {});
}

void Pair::poll() {
    for (ibv_wc wc{}; ibv_poll_cq(completions_, 1, &wc) == 1;)
        (wc.qp_num == sender->qp_num ? sent : received).push_back(wc);
}

bool Pair::await(std::size_t sends, std::size_t receives, std::uint64_t longest_ns) {
    return Network::get().run(longest_ns, [&] {
        poll();
        return sent.size() >= sends && received.size() >= receives;
    });
}

bool Pair::guards_are_intact() const noexcept {
    static const Bytes whole(guard_size, guard);
    const auto intact = [](std::span<const std::byte> bytes) {
        return std::memcmp(bytes.data(), whole.data(), guard_size) == 0;
    };
    return intact(std::span(far_).first(guard_size)) && intact(std::span(far_).last(guard_size));
}

Packet Pair::request(Kind kind, std::uint32_t psn) const noexcept {
    return {.transport = transport_,
            .kind = kind,
            .wants_acknowledgement = true,
            .mtu = IBV_MTU_1024,
            .destination = receiver->qp_num,
            .psn = psn,
            .source = sender->qp_num,
            .session = 1,
            .access_key = access_key,
            .remote_address = nic::address_of(far_region_->addr),
            .key = far_region_->rkey,
            .shared_queue = shared_queue_number_};
}

}  // namespace anyverbs::simulation
