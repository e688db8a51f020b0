// A completion queue in ConnectX's format. Entry n of the ring shows entry n of the queue.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstdint>

#include "nic/mlx5/doorbell_record.hpp"
#include "nic/objects/completion.hpp"

namespace anyverbs::nic::mlx5 {

class CompletionRing {
public:
    struct Arming {
        std::uint32_t first_unseen;  // Its low 24 bits.
        bool solicited_only;
    };

    CompletionRing(ProtectionDomain* domain, std::uint32_t count, std::uint32_t entry_size);

    void clear() noexcept;
    void write(std::uint32_t index, const Completion& completion, const HeldPayload& payload, bool solicited) noexcept;

    // What the program has written to the doorbell record. The index has 24 bits.
    [[nodiscard]] std::uint32_t consumed() const noexcept { return record_.get(consumer_word); }
    [[nodiscard]] Arming arming() const noexcept;
    void set_consumed(std::uint32_t index) noexcept;

    void describe(mlx5dv_cq& description) const noexcept;

private:
    static constexpr int consumer_word = 0;
    static constexpr int arming_word = 1;

    [[nodiscard]] std::byte* entry(std::uint32_t index) const noexcept {
        return entries_.data() + std::size_t{index & (count_ - 1)} * entry_size_;
    }

    std::uint32_t count_;
    std::uint32_t entry_size_;
    QueueMemory entries_;
    DoorbellRecord record_;
};

}  // namespace anyverbs::nic::mlx5
