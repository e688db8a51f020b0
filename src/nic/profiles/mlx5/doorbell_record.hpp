// Two big-endian words in which a program and the device tell each other how far they have got in a ring.
#pragma once

#include <endian.h>

#include <atomic>
#include <cstdint>
#include <utility>

#include "nic/objects/domains.hpp"
#include "nic/profiles/mlx5/ring_memory.hpp"

namespace anyverbs::nic::mlx5 {

class DoorbellRecord {
public:
    explicit DoorbellRecord(const QueueAllocator* allocator)
        : memory_(allocator, QueueMemory::Purpose::doorbell_record, 8, 8) {}
    explicit DoorbellRecord(UmemPlace place) : memory_(std::move(place)) {}

    [[nodiscard]] bool is_borrowed() const noexcept { return memory_.is_borrowed(); }
    [[nodiscard]] __be32* words() const noexcept { return reinterpret_cast<__be32*>(memory_.data()); }
    // Pairs with the program's barrier between using the ring and writing the record.
    [[nodiscard]] std::uint32_t get(int word) const noexcept {
        return be32toh(at(word, false).load(std::memory_order_acquire));
    }
    // Pairs with the barrier of a program that reads the ring after the record.
    void set(int word, std::uint32_t value) const noexcept {
        at(word, true).store(htobe32(value), std::memory_order_release);
    }
    [[nodiscard]] std::uint32_t exchange(int word, std::uint32_t value) const noexcept {
        return be32toh(at(word, true).exchange(htobe32(value)));
    }

private:
    [[nodiscard]] std::atomic_ref<__be32> at(int word, bool writing) const noexcept {
        return std::atomic_ref(*reinterpret_cast<__be32*>(memory_.at(word * sizeof(__be32), sizeof(__be32), writing)));
    }

    RingMemory memory_;
};

}  // namespace anyverbs::nic::mlx5
