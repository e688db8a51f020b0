// The numbers of this process's queue pairs and shared receive queues. Changing it needs all workers.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "nic/base/zeroed_array.hpp"
#include "nic/protocol/caps.hpp"
#include "nic/protocol/directory.hpp"
#include "nic/transport/fabric.hpp"

namespace anyverbs::nic {

class CqContext;
class QpContext;
class SrqContext;

class QueueTable {
public:
    QueueTable() { by_node_.fill(&queue_pairs_[max_queue_pairs]); }

    // Takes a first node. Further ones are claimed as their numbers are needed.
    void open(Fabric& fabric);
    void close() noexcept;

    // Null if this process has no such queue.
    [[nodiscard]] QpContext* find_qp(std::uint32_t number) const noexcept {
        return by_node_[node_of(number)][index_of(number)];
    }
    [[nodiscard]] SrqContext* find_srq(std::uint32_t number) const noexcept {
        return node_of(number) == node() ? shared_queues_[index_of(number)] : nullptr;
    }
    [[nodiscard]] bool owns(std::uint32_t number) const noexcept { return place_of(number) < max_queue_pairs; }
    // The first. No number has it while the table is closed.
    [[nodiscard]] std::uint32_t node() const noexcept { return nodes_ != 0 ? node_numbers_[0] : node_count; }

    // These are for numbers that it owns. A place is less than max_queue_pairs.
    [[nodiscard]] std::uint32_t place_of(std::uint32_t number) const noexcept {
        return static_cast<std::uint32_t>(by_node_[node_of(number)] - &queue_pairs_[0]) + index_of(number);
    }
    [[nodiscard]] ResponderRecord& qp_record(std::uint32_t number) const noexcept {
        return records_of(number).queue_pairs[index_of(number)];
    }
    [[nodiscard]] ReceiveRecord& receive_record(std::uint32_t number) const noexcept {
        return records_of(number).receives[index_of(number)];
    }
    [[nodiscard]] VisitRecord& visit_record(std::uint32_t number) const noexcept {
        return records_of(number).visits[index_of(number)];
    }
    [[nodiscard]] SharedQueueRecord& srq_record(std::uint32_t number) const noexcept {
        return directory_->shared_queues[index_of(number)];
    }
    void set_qp(std::uint32_t number, QpContext* queue_pair) noexcept { queue_pairs_[place_of(number)] = queue_pair; }
    void set_srq(std::uint32_t number, SrqContext* queue) noexcept { shared_queues_[index_of(number)] = queue; }

    template <class OnQp, class OnSrq>
    void for_each(OnQp on_qp, OnSrq on_srq) const {
        for (std::uint32_t place = 0; place != nodes_ * queues_per_node; ++place) {
            if (queue_pairs_[place] != nullptr) on_qp(*queue_pairs_[place]);
            if (place < queues_per_node && shared_queues_[place] != nullptr) on_srq(*shared_queues_[place]);
        }
    }

    // A number that is not in use. They go in rotation, so that one is not soon reused. Refuses if there is none.
    std::uint32_t free_qp_number(const Caps& caps, std::string_view fabric_name);
    std::uint32_t free_srq_number();

    std::unordered_multimap<std::uint32_t, QpContext*> opened;  // Further handles on XRC targets.
    std::unordered_map<std::uint32_t, CqContext*> exported_cqs;

private:
    [[nodiscard]] NodeRecords& records_of(std::uint32_t number) const noexcept {
        return directory_->nodes[place_of(number) / queues_per_node];
    }
    void add_node();
    std::optional<std::uint32_t> find_free(std::uint32_t first, std::uint32_t end,
                                           std::uint32_t& cursor) const noexcept;

    ZeroedArray<QpContext*> queue_pairs_{max_queue_pairs +
                                         queues_per_node};  // The last part stays empty, for others' nodes.
    std::array<QpContext**, node_count> by_node_;
    ZeroedArray<SrqContext*> shared_queues_{queues_per_node};
    Fabric* fabric_ = nullptr;
    Directory* directory_ = nullptr;
    std::uint32_t nodes_ = 0;
    std::array<std::uint32_t, max_nodes_in_process> node_numbers_{};
    std::uint32_t low_cursor_ = 0;
    std::uint32_t high_cursor_ = 0;
    std::uint32_t srq_cursor_ = low_indexes;
};

}  // namespace anyverbs::nic
