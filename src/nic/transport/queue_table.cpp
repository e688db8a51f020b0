#include "nic/transport/queue_table.hpp"

#include <cerrno>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {

void QueueTable::open(Fabric& fabric) {
    fabric_ = &fabric;
    directory_ = &fabric.directory();
    add_node();
}

// In the child of a fork it may still have the parent's queues.
void QueueTable::close() noexcept {
    const auto clear = [](auto* first, std::size_t count) {
        std::replace_if(
            first, first + count, [](const void* entry) { return entry != nullptr; }, nullptr);
    };
    clear(&queue_pairs_[0], nodes_ * queues_per_node);
    clear(&shared_queues_[0], nodes_ != 0 ? queues_per_node : 0);
    by_node_.fill(&queue_pairs_[max_queue_pairs]);
    opened.clear();
    nodes_ = 0;
}

void QueueTable::add_node() {
    const std::uint32_t node = fabric_->claim_node();
    directory_->node_numbers[nodes_] = node_numbers_[nodes_] = node;
    by_node_[node] = &queue_pairs_[nodes_++ * queues_per_node];
}

std::optional<std::uint32_t> QueueTable::find_free(std::uint32_t first, std::uint32_t end,
                                                   std::uint32_t& cursor) const noexcept {
    for (std::uint32_t tries = first; tries != end; ++tries) {
        cursor = (cursor + 1) % (end - first);
        const std::uint32_t place = first + cursor;
        const std::uint32_t number = number_at(node_numbers_[place / queues_per_node], place % queues_per_node);
        if (queue_pairs_[place] == nullptr && qp_record(number).handles == 0) return number;
    }
    return std::nullopt;
}

// Only a device with short numbers needs the low indexes, so others are given them last.
std::uint32_t QueueTable::free_qp_number(const Caps& caps, std::string_view fabric_name) {
    const bool is_short = caps.qpn_mask != low_24_bits;
    if (is_short && node() >= low_nodes) {
        refuse(ENOMEM, "fabric {} has {} processes that can use {}, which is the limit. Separate jobs with --fabric",
               fabric_name, low_nodes - 1, caps.name);
    }
    while (!is_short) {
        if (const auto number = find_free(low_indexes, nodes_ * queues_per_node, high_cursor_)) return *number;
        if (nodes_ == max_nodes_in_process) break;
        add_node();
        high_cursor_ = (nodes_ - 1) * queues_per_node - low_indexes - 1;
    }
    if (const auto number = find_free(0, low_indexes, low_cursor_)) return *number;
    refuse(ENOMEM, "all {} queue pair numbers of this process are in use", caps.max_qp);
}

std::uint32_t QueueTable::free_srq_number() {
    for (std::uint32_t tries = 0; tries != queues_per_node; ++tries) {
        srq_cursor_ = (srq_cursor_ + 1) % queues_per_node;
        if (shared_queues_[srq_cursor_] == nullptr) return number_at(node(), srq_cursor_);
    }
    refuse(ENOMEM, "all {} shared receive queue numbers are in use", queues_per_node);
}

}  // namespace anyverbs::nic
