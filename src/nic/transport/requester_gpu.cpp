// What the ordered requester does about local memory that the GpuCopier serves. Only this queue pair waits for it.
#include "nic/transport/describe.hpp"
#include "nic/transport/ordered_requester.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t look_again_ns = 500'000;

}  // namespace

bool OrderedRequester::can_reach_gpu(const Work& work) noexcept {
    if (worker_.core.gpu.is_late()) return wait_for_gpu();
    if (offset_ == 0) worker_.core.gpu.begin_message(work.length);
    if (fetches(work.operation)) landing_ = next_;
    return true;
}

bool OrderedRequester::wait_for_gpu() noexcept {
    pause_ = Pause::receiver_not_ready;
    timer_.start(look_again_ns);
    return false;
}

// For the oldest work, which counts as a fetch in flight, and whose bytes have all been scattered.
bool OrderedRequester::finish_when_landed() noexcept {
    landing_ = done_;
    landing_ticket_ = worker_.core.gpu.newest();
    return finish_if_landed();
}

bool OrderedRequester::finish_if_landed() noexcept {
    if (!worker_.core.gpu.await(landing_ticket_)) {
        pause_ = Pause::landing;
        timer_.start(look_again_ns);
        return false;
    }
    landing_.reset();
    --fetches_in_flight_;
    Work& work = queue_.at(done_);
    if (fetches(work.operation) && !has_landed(work, owner_)) {
        next_ = done_;
        return fail_when_oldest(IBV_WC_LOC_PROT_ERR);
    }
    complete();
    return owner_.can_send();
}

}  // namespace anyverbs::nic
