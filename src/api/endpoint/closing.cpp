// The end of an endpoint. An inject has no event to wait for, so closing waits for what is under way.
#include <cstdio>

#include "api/endpoint/queues.hpp"

namespace anyverbs::detail {
namespace {

// Far longer than a round trip, and than DC takes to give up on a dead peer.
constexpr std::chrono::seconds linger{2};

// Contexts are not read: at exit they may be gone. Only a receive can be too short, since sends have been measured.
bool ends_transmit(const EndpointNode& node, const ibv_wc& completion) noexcept {
    if (completion.status == IBV_WC_SUCCESS) return (completion.opcode & IBV_WC_RECV) == 0;
    return completion.status != IBV_WC_LOC_LEN_ERR && std::ranges::count(node.lanes, completion.qp_num, &Lane::number);
}

}  // namespace

EndpointNode::~EndpointNode() {
    if (is_inherited()) {  // No lock guards these, and a thread of the parent may have been changing them.
        abandon(refusals);
        abandon(fault);
        return;
    }
    std::unique_lock lock(peers->mutex);
    sends_under_way -= held_work.size();  // What `more` still holds back was never started.
    held_work.clear();
    held_sends.clear();
    lock.unlock();
    linger_on(std::array<Lingerer*, 1>{this});
    lock.lock();
    std::erase(peers->endpoints, this);
}

// At exit another thread may still be using the endpoint, so this changes nothing that the data path has.
bool EndpointNode::has_settled(Timeout waited) noexcept {
    Completion completion{};
    while (sends_under_way > ended_in_closing && completions.poll({&completion, 1}) == 1) {
        if (!ends_transmit(*this, completion.raw())) continue;
        ++ended_in_closing;
        if (!completion.ok() && (completion.id() & 3U) != 0) ++failed_in_closing;
    }
    const std::uint32_t left = std::max(sends_under_way, ended_in_closing) - ended_in_closing;
    if (left != 0 && waited < linger) return false;
    ended_in_closing += left;
    if (const std::uint32_t lost = left + std::exchange(failed_in_closing, 0); lost != 0) {
        std::fprintf(stderr,
                     "anyverbs: an Endpoint is closing, and %u of its operations failed or did not end within %d s, so "
                     "they may not have arrived. Poll until they have ended before you close it\n",
                     lost, static_cast<int>(linger.count()));
    }
    return true;
}

}  // namespace anyverbs::detail
