// Completion queues that are too small for the queues that use them.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "nic/inspect/check/findings.hpp"
#include "nic/protocol/responder_record.hpp"

namespace anyverbs::nic {
class CompletionQueue;
class Object;
class QueuePair;
}  // namespace anyverbs::nic

namespace anyverbs::nic::check {

class Checker;

class Overruns {
public:
    explicit Overruns(Checker& checker) noexcept : checker_(checker) {}

    // By what the program asked for, since it cannot know how a device rounds that up.
    void on_created(QueuePair& queue_pair, const ibv_qp_cap& wanted);
    void on_destroyed(const Object& object) noexcept;

    // The count of signalled work whose completions have not been polled. It lives as long as the queue.
    std::uint32_t& owed_to(const CompletionQueue& queue) { return loads_[&queue].owed; }
    void check_sge(QueuePair& sender, std::uint32_t owed, const Stack* posted) noexcept;

private:
    struct Load {
        std::uint32_t owed = 0;
        std::uint64_t depth = 0;
        std::unordered_set<const Object*> users;
    };
    // What a queue pair or a shared receive queue adds to the load of each completion queue.
    using Depths = std::map<const CompletionQueue*, std::uint32_t>;

    void add(CompletionQueue& queue, const Object& user, std::uint32_t depth, QueuePair& cause);

    Checker& checker_;
    std::unordered_map<const CompletionQueue*, Load> loads_;
    std::unordered_map<const Object*, Depths> users_;
};

}  // namespace anyverbs::nic::check
