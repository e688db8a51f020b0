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
        return be32toh(word_in(memory_.at(word * sizeof(__be32), sizeof(__be32))).load(std::memory_order_acquire));
    }
    // Pairs with the barrier of a program that reads the ring after the record.
    void set(int word, std::uint32_t value) const noexcept {
        memory_.change(word * sizeof(__be32), sizeof(__be32),
                       [=](std::byte* bytes) { word_in(bytes).store(htobe32(value), std::memory_order_release); });
    }
    [[nodiscard]] std::uint32_t exchange(int word, std::uint32_t value) const noexcept {
        memory_.change(word * sizeof(__be32), sizeof(__be32),
                       [&](std::byte* bytes) { value = be32toh(word_in(bytes).exchange(htobe32(value))); });
        return value;
    }

private:
    static std::atomic_ref<__be32> word_in(std::byte* bytes) noexcept {
        return std::atomic_ref(*reinterpret_cast<__be32*>(bytes));
    }

    RingMemory memory_;
};

}  // namespace anyverbs::nic::mlx5
