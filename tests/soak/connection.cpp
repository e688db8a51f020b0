#include "soak/connection.hpp"

#include "soak/devx_queues.hpp"
#include "soak/raw_queues.hpp"
#include "soak/verbs_queues.hpp"

namespace anyverbs::soak {
namespace {

unsigned access_for(const Plan& plan) {
    return plan.nic == Nic::efa ? test::full_access & ~IBV_ACCESS_REMOTE_ATOMIC : test::full_access;
}

}  // namespace

Connection::Connection(const Adapter& device, const Lane& lane, unsigned end)
    : plan_(lane.plan),
      stride_((sizeof(ibv_grh) + plan_.longest + margin + 7) / 8 * 8),
      buffers_((plan_.window + margin + test::page_size() - 1) / test::page_size() * test::page_size()),
      memory_(buffers_ + (plan_.depth + plan_.receives) * stride_, buffers_, plan_.shareable.at(end)),
      iova_(reinterpret_cast<std::uintptr_t>(memory().data())) {
    if (plan_.dma_buf.at(end)) {
        // mlx5 scatters a small message from its CQE to the iova, so there that must be the memory's address.
        if (plan_.nic != Nic::mlx5) iova_ = plan_.qkey() * test::page_size();
        const auto access = static_cast<int>(access_for(plan_));
        region_ = test::own(ibv_reg_dmabuf_mr(device.pd.get(), 0, memory().size(), iova_, memory_.file(), access));
    } else {
        region_ = device.enrol(memory(), access_for(plan_));
    }
    local_key_ = region_->lkey;
    if (plan_.managed) rendezvous_.emplace(device, lane, end);
    if (plan_.devx.at(end)) {
        queues_ = std::make_unique<DevxQueues>(device, plan_);
    } else if (plan_.type == Type::raw) {
        queues_ = std::make_unique<RawQueues>(device, plan_, end);
    } else {
        queues_ = std::make_unique<VerbsQueues>(device, plan_, rendezvous_ ? &*rendezvous_ : nullptr);
    }
}

Card Connection::card() const {
    Card own_card{.window = {iova_, region_->rkey}, .listener = rendezvous_ ? rendezvous_->address() : sockaddr_in{}};
    queues_->describe(own_card);
    return own_card;
}

bool Connection::connect(const Card& peer) {
    peers_window_ = peer.window;
    return queues_->connect(peer);
}

void Connection::expect_connected() {
    if (rendezvous_) rendezvous_->expect_connected();
}

bool Connection::disconnect(bool insists, Tally& tally) {
    if (rendezvous_ && rendezvous_->is_established()) {
        if (rendezvous_->disconnect()) {
            ++tally.disconnections;
        } else if (insists) {
            return false;
        }
    }
    rendezvous_.reset();
    return true;
}

void Connection::join_hub() {
    queues_->join_hub();
    has_joined_ = true;
}

void Connection::post(const Operation& operation, bool fenced) {
    const test::Bytes bytes = buffer(operation.index);
    // The program's own call reads inline data, from where it is now.
    const std::uint64_t start = operation.is_inline ? reinterpret_cast<std::uintptr_t>(bytes.data()) : iova_of(bytes);
    const ibv_sge rest{start + operation.split, operation.length - operation.split, local_key_};
    queues_->post(operation,
                  operation.split == 0 ? test::Pieces{rest} : test::Pieces{{start, operation.split, local_key_}, rest},
                  peers_window_ + operation.offset, fenced);
}

void Connection::post_receive(std::uint32_t slot) {
    queues_->post_receive({iova_of(receive_buffer(slot)), static_cast<std::uint32_t>(stride_ - margin), local_key_},
                          slot);
}

}  // namespace anyverbs::soak
