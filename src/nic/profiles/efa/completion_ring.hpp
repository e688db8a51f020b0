// A completion queue in EFA's format, as efadv_query_cq gives it out. Entry n of the ring shows entry n of the queue.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nic/base/zeroed_array.hpp"
#include "nic/objects/completion_queue.hpp"
#include "nic/objects/pinned_memory.hpp"
#include "nic/profiles/efa/ring_format.hpp"
#include "nic/transport/doorbells.hpp"

namespace anyverbs::nic::efa {

class CompletionRing final : public CompletionSink {
public:
    // It takes the locks that it needs, and makes the ring if the queue has none yet.
    static CompletionRing& of(CompletionQueue& queue);
    // The same for a new queue, whose entries are to lie in a dma-buf. `shown` is where the program has them, or null.
    static void place(CompletionQueue& queue, const DmaBufPart& part, void* shown);

    explicit CompletionRing(CompletionQueue& owner);

    [[nodiscard]] void* entries() const noexcept { return programs_ ? shown_ : &entries_[0]; }
    [[nodiscard]] std::uint32_t* doorbell() const noexcept { return registers_->word_at(0); }

private:
    void write(std::uint32_t index, const Completion& completion, const HeldPayload& payload,
               bool solicited) noexcept override;
    // Programs need not tell the device how far they have read.
    [[nodiscard]] std::uint32_t consumed() const noexcept override { return polled_; }
    void set_consumed(std::uint32_t index) noexcept override { polled_ = index; }
    void close() noexcept override;
    void on_doorbell(std::uint32_t word) noexcept;

    CompletionQueue& owner_;
    std::uint32_t count_;
    std::uint32_t polled_ = 0;  // By the library.
    ZeroedArray<CompletionEntry> entries_;
    std::optional<PinnedMemory> programs_;  // If there is such memory, it takes the place of `entries_`.
    void* shown_ = nullptr;
    std::optional<Registers> registers_;
    std::optional<Doorbell> doorbell_;  // Only with a channel.
};

}  // namespace anyverbs::nic::efa
