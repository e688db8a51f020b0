#include "nic/transport/frame_queue.hpp"

#include <array>
#include <utility>

#include "nic/ethernet/offloads.hpp"
#include "nic/transport/frame_losses.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic {
namespace {

// In the byte count of a multi-packet completion, above the length.
constexpr std::uint32_t stride_count_shift = 16;
constexpr std::uint32_t filler = 1U << 31;

FrameFacts facts_of(const Arrival& arrival, bool strips_vlan) noexcept {
    const ethernet::Headers& headers = arrival.headers;
    const bool is_inner = headers.is_tunnelled && arrival.target.options().frames.sees_tunnels;
    const ethernet::Fields& fields = is_inner ? headers.key.inner : headers.key.outer;
    const ethernet::Offsets& offsets = is_inner ? headers.inner : headers.outer;
    const auto [network_is_right, transport_is_right] = ethernet::check_checksums(arrival.frame, fields, offsets);
    const bool is_stripped = strips_vlan && headers.key.outer.has_vlan != 0;
    const auto flag = [](bool is_set, FrameFacts::Flag bit) { return is_set ? bit : 0; };
    return {.tag = arrival.tag,
            .hash = arrival.hash,
            .vlan = is_stripped ? be16toh(headers.key.outer.vlan) : std::uint16_t{0},
            .flags = static_cast<std::uint8_t>(
                flag(fields.ip_version == 4, FrameFacts::ipv4) | flag(fields.ip_version == 6, FrameFacts::ipv6) |
                flag(offsets.transport != 0, fields.protocol == IPPROTO_TCP ? FrameFacts::tcp : FrameFacts::udp) |
                flag(network_is_right, FrameFacts::network_is_right) |
                flag(transport_is_right, FrameFacts::transport_is_right) |
                flag(is_stripped, FrameFacts::vlan_is_stripped) | flag(is_inner, FrameFacts::tunnelled))};
}

}  // namespace

bool FrameQueue::place(const Arrival& arrival) noexcept {
    if (rarely(!is_ready())) return explain_loss(arrival.target, FrameLoss::not_ready, arrival.frame), true;
    std::array<std::byte, ethernet::longest_frame + ethernet::fcs_length> reshaped;
    std::span<const std::byte> bytes = arrival.frame;
    const bool strips = options.strips_vlan && arrival.headers.key.outer.has_vlan != 0;
    if (rarely(strips || options.scatters_fcs))
        bytes = {reshaped.data(), ethernet::reshape(bytes, strips, options.scatters_fcs, reshaped.data())};
    const auto length = static_cast<std::uint32_t>(bytes.size());
    return !make_room(arrival, length) || copy(arrival, bytes);
}

inline std::uint32_t FrameQueue::strides_for(std::uint32_t length) const noexcept {
    return (options.strides->shift + length + options.strides->bytes - 1) / options.strides->bytes;
}

// False if the frame is lost. What is left of a multi-packet receive that cannot hold it is given back empty.
inline bool FrameQueue::make_room(const Arrival& arrival, std::uint32_t length) noexcept {
    if (options.strides && held_ != no_receive && next_stride_ + strides_for(length) > options.strides->count) {
        const std::uint32_t rest = options.strides->count - next_stride_;
        push(rest, [rest](ibv_wc& wc, Origin&) { wc.byte_len = filler | rest << stride_count_shift; });
        if (!is_ready()) return false;
    }
    return held_ != no_receive || take_receive(arrival, length);
}

inline bool FrameQueue::take_receive(const Arrival& arrival, std::uint32_t length) noexcept {
    const QpContext& target = arrival.target;
    next_stride_ = 0;
    if (rarely((held_ = receives_.take()) == no_receive)) {
        ++target.worker().counters.wire.no_queue;
        return explain_loss(target, FrameLoss::none_posted, arrival.frame), false;
    }
    Hooks* hooks = target.worker().hooks;
    if (!rarely(hooks != nullptr)) return true;
    const Request request{.operation = Operation::send,
                          .transport = TransportType::raw,
                          .destination = queue_address(target.device().port(), target.number()),
                          .length = length,
                          .total = length};
    const ibv_wc_status status = hooks->on_receive(target.device(), &target, receives_, held_, request);
    if (status != IBV_WC_SUCCESS) fail_receive(arrival, status);
    return status == IBV_WC_SUCCESS;
}

inline bool FrameQueue::copy(const Arrival& arrival, std::span<const std::byte> bytes) noexcept {
    const QpContext& target = arrival.target;
    Core& core = target.core();
    const auto length = static_cast<std::uint32_t>(bytes.size());
    const std::uint32_t offset = options.strides ? next_stride_ * options.strides->bytes + options.strides->shift : 0;
    const std::span<const ibv_sge> list = receives_.at(held_).sges();
    if (rarely(offset + length > length_of(list))) {
        explain("qp {:#x}: a frame of {} bytes does not fit its receive of {}. Post longer receives", target.number(),
                length, length_of(list));
        return fail_receive(arrival, IBV_WC_LOC_LEN_ERR), true;
    }
    IoVector memory;
    if (!core.keys.resolve(list, receives_.list().pdn, IBV_ACCESS_LOCAL_WRITE, offset, length, memory, target.number()))
        return fail_receive(arrival, IBV_WC_LOC_PROT_ERR), true;
    const bool uses_gpu = rarely(core.gpu.is_in_use()) && memory.any_indirect();
    if (uses_gpu && core.gpu.is_late()) return false;
    if (uses_gpu) core.gpu.begin_message(length);
    const bool is_copied = memory.scatter(bytes.data(), length);
    if (uses_gpu && (is_copied ? !core.gpu.await(core.gpu.newest()) : GpuCopier::take_lateness())) return false;
    if (rarely(!is_copied) || (uses_gpu && memory.any_lost())) {
        explain(memory_gone_cause, target.number());
        return fail_receive(arrival, IBV_WC_LOC_PROT_ERR), true;
    }
    complete(arrival, length);
    return true;
}

inline void FrameQueue::complete(const Arrival& arrival, std::uint32_t length) noexcept {
    const QpContext& target = arrival.target;
    ++target.traffic().receives;
    target.traffic().receive_bytes += length;
    ++target.port_counts().received.messages;
    target.port_counts().received.bytes += length;

    FrameFacts facts = facts_of(arrival, options.strips_vlan);
    const std::uint32_t strides = options.strides ? strides_for(length) : 0;
    if (options.strides) facts.stride = static_cast<std::uint16_t>(next_stride_);
    push(strides, [&](ibv_wc& wc, Origin& origin) {
        wc.byte_len = options.strides ? strides << stride_count_shift | (options.strides->shift + length) : length;
        if (target.device().caps().has_connectx_library) FrameFacts::show_tag_as_number(wc, arrival.tag);
        if (options.flags_checksums && facts.has_right_ipv4_checksums()) wc.wc_flags = IBV_WC_IP_CSUM_OK;
        facts.store(wc, origin);
    });
}

// The receive ends with its last stride.
template <class Fill>
void FrameQueue::push(std::uint32_t strides, Fill fill) noexcept {
    const Receive& receive = receives_.at(held_);
    const auto describe = [&](ibv_wc& wc, Origin& origin) {
        wc.wr_id = receive.wr_id;
        wc.opcode = IBV_WC_RECV;
        wc.qp_num = number();
        origin.ring_index = receive.ring_index;
        fill(wc, origin);
    };
    next_stride_ += strides;
    const bool is_reported = options.strides && next_stride_ != options.strides->count
                                 ? receives_.complete_none(completions_, describe)
                                 : receives_.complete(std::exchange(held_, no_receive), completions_, false, describe);
    if (rarely(!is_reported)) fail(true);
}

// A card's queue goes on after a frame that was too long.
void FrameQueue::fail_receive(const Arrival& arrival, ibv_wc_status status) noexcept {
    const std::uint32_t index = std::exchange(held_, no_receive);
    arrival.target.note_error("receive", receives_.at(index).wr_id, status);
    ++arrival.target.worker().counters.errors;
    const bool is_reported = receives_.fail(index, completions_, status, number());
    if (!is_reported || status != IBV_WC_LOC_LEN_ERR) fail(!is_reported);
}

}  // namespace anyverbs::nic
