#include "anyverbs/verbs/completion.hpp"

#include <thread>

#include "api/node.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;

static_assert(sizeof(Completion) == sizeof(ibv_wc));

namespace {

// How often a waiter looks that cannot sleep on the channel, because that is shared or has a sleeper already.
constexpr std::chrono::microseconds nap{200};

const ibv_cq* take_event(ibv_comp_channel* channel) {
    ibv_cq* queue = nullptr;
    void* context = nullptr;
    if (verbs().ibv_get_cq_event(channel, &queue, &context) != 0) {
        check_empty("ibv_get_cq_event");
        return nullptr;
    }
    verbs().ibv_ack_cq_events(queue, 1);
    return queue;
}

void check_depth(const char* call, const DeviceNode& device, std::uint32_t depth) {
    if (depth == 0) fail(call, EINVAL, "depth must be at least 1");
    check_limit(call, "depth", depth, device.limits.max_cqe, device.info.name);
}

std::size_t take(CompletionQueue& queue, std::span<Completion> into) {
    const int count = queue.poll(into);
    if (count < 0) refused("ibv_poll_cq", EIO, "the queue has failed; perhaps it overran. Make it deeper");
    return count;
}

const ChannelNode& channel_of(const CompletionsNode& node) {
    if (node.channel == nullptr)
        fail(CompletionsNode::name, EOPNOTSUPP, "{} has no completion events. Use poll() or next()",
             node.device->info.name);
    return *node.channel;
}

}  // namespace

std::string to_string(Opcode opcode) {
    switch (opcode) {
        case Opcode::send: return "send";
        case Opcode::write: return "write";
        case Opcode::read: return "read";
        case Opcode::compare_swap: return "compare_swap";
        case Opcode::fetch_add: return "fetch_add";
        case Opcode::bind: return "bind";
        case Opcode::invalidate: return "invalidate";
        case Opcode::segmented_send: return "segmented_send";
        case Opcode::receive: return "receive";
        case Opcode::receive_write: return "receive_write";
        case Opcode::layout: return "layout";
    }
    return fmt::format("opcode {}", static_cast<int>(opcode));
}

void Completion::raise() const {
    throw Error(fmt::format("work on queue pair {:#x}", queue_pair()), EIO, cause_of_work(status(), queue_pair(), id()),
                status(), id());
}

CompletionChannel::CompletionChannel(const Device& device) {
    auto node = std::make_shared<ChannelNode>(share<DeviceNode>(device));
    node->own("ibv_create_comp_channel", verbs().ibv_create_comp_channel(device.raw()),
              verbs().ibv_destroy_comp_channel);
    make_nonblocking(node->raw->fd);
    give(*this, node);
}

int CompletionChannel::descriptor() const { return node_of<ChannelNode>(*this).raw->fd; }

const ibv_cq* CompletionChannel::next_event(Timeout timeout) {
    const ibv_cq* queue = try_next_event(timeout);
    if (queue == nullptr) throw_timeout("CompletionChannel::next_event");
    return queue;
}

const ibv_cq* CompletionChannel::try_next_event(Timeout timeout) {
    const Deadline deadline(timeout);
    const int source = descriptor();
    node_of<ChannelNode>(*this).check_served(ChannelNode::name);
    do {
        if (const ibv_cq* queue = take_event(raw())) return queue;
    } while (sleep_on({source}, deadline));
    return nullptr;
}

CompletionQueue::CompletionQueue(const Device& device, const CompletionQueueOptions& options) {
    auto node = std::make_shared<CompletionsNode>(share<DeviceNode>(device));
    check_depth("ibv_create_cq", *node->device, options.depth);
    if (options.vector < 0 || options.vector >= device.raw()->num_comp_vectors) {
        fail("ibv_create_cq", EINVAL, "vector is {}, but those of {} go from 0 to {}", options.vector,
             device.info().name, device.raw()->num_comp_vectors - 1);
    }
    node->shares_channel = options.channel != nullptr;
    const CompletionChannel own = node->shares_channel ? CompletionChannel() : CompletionChannel(device);
    const CompletionChannel& channel = node->shares_channel ? *options.channel : own;
    ibv_comp_channel* events = depend<ChannelNode>(*node, channel);
    node->channel = &node_of<ChannelNode>(channel);
    node->channel->served_in = forks;

    ibv_cq* made = nullptr;
    has_frames_ = node->has_frames = options.frames;
    if (options.parent_domain != nullptr || options.frames) {
        constexpr std::uint64_t of_frames =
            IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_CVLAN | IBV_WC_EX_WITH_FLOW_TAG;
        ibv_cq_init_attr_ex attributes{.cqe = options.depth,
                                       .channel = events,
                                       .comp_vector = static_cast<std::uint32_t>(options.vector),
                                       .wc_flags = options.frames ? of_frames : std::uint64_t{IBV_WC_STANDARD_FLAGS}};
        if (options.parent_domain != nullptr) {
            attributes.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD;
            attributes.parent_domain = depend<DomainNode>(*node, *options.parent_domain);
        }
        made = ibv_cq_ex_to_cq(ibv_create_cq_ex(device.raw(), &attributes));
    } else {
        made = verbs().ibv_create_cq(device.raw(), static_cast<int>(options.depth), nullptr, events, options.vector);
        // Some EFA cards have no events. Waits then nap.
        if (made == nullptr && errno == EOPNOTSUPP && !node->shares_channel) {
            node->channel = nullptr;
            made =
                verbs().ibv_create_cq(device.raw(), static_cast<int>(options.depth), nullptr, nullptr, options.vector);
        }
    }
    node->own("ibv_create_cq", made, verbs().ibv_destroy_cq);
    give(*this, node);
}

Completion CompletionQueue::next(Timeout timeout) { return or_timeout("CompletionQueue::next", try_next(timeout)); }

std::optional<Completion> CompletionQueue::try_next(Timeout timeout) {
    Completion completion{};
    if (try_next({&completion, 1}, timeout) == 0) return std::nullopt;
    return completion;
}

std::size_t CompletionQueue::try_next(std::span<Completion> into, Timeout timeout) {
    auto& node = node_of<CompletionsNode>(*this);
    if (const std::size_t count = take(*this, into); count != 0 || timeout <= no_wait || into.empty()) return count;

    if (node.channel != nullptr) node.channel->check_served(CompletionsNode::name);
    const bool can_sleep = node.channel != nullptr && !node.shares_channel;
    const Clock::time_point start = Clock::now();
    const Deadline deadline(timeout, start);
    std::unique_lock sleeper(node.sleeping, std::defer_lock);
    for (;;) {
        const Clock::time_point now = Clock::now();
        const bool spinning = now - start < spin_time;
        // One thread at a time: arming clears the event that another would sleep on.
        if (!spinning && can_sleep && (sleeper.owns_lock() || sleeper.try_lock())) arm();
        if (const std::size_t count = take(*this, into); count != 0 || deadline.passed(now)) return count;
        if (sleeper.owns_lock()) {
            sleep_on({descriptor()}, deadline);
        } else if (!spinning) {
            std::this_thread::sleep_for(std::min<Timeout>(nap, deadline.left()));
        }
    }
}

void CompletionQueue::arm(bool solicited_only) {
    const auto& node = node_of<CompletionsNode>(*this);
    channel_of(node).check_served(CompletionsNode::name);
    if (!node.shares_channel) {
        while (take_event(raw()->channel) != nullptr) {
        }
    }
    check("ibv_req_notify_cq", ibv_req_notify_cq(raw(), solicited_only ? 1 : 0));
}

int CompletionQueue::descriptor() const { return channel_of(node_of<CompletionsNode>(*this)).raw->fd; }

std::uint32_t CompletionQueue::depth() const { return node_of<CompletionsNode>(*this).raw->cqe; }

void CompletionQueue::resize(std::uint32_t depth) {
    check_depth("ibv_resize_cq", *node_of<CompletionsNode>(*this).device, depth);
    check("ibv_resize_cq", verbs().ibv_resize_cq(raw(), static_cast<int>(depth)));
}

}  // namespace anyverbs
