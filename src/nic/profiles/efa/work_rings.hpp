// The send and receive rings of a queue pair in EFA's format, as efadv_query_qp_wqs gives them out. Work that is posted
// through the library does not appear in them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "nic/base/zeroed_array.hpp"
#include "nic/objects/queue_pair.hpp"
#include "nic/profiles/efa/ring_format.hpp"
#include "nic/transport/doorbells.hpp"

namespace anyverbs::nic::efa {

class WorkRings final : public WorkSource, private ReceiveSource {
public:
    struct Ring {
        std::byte* entries;
        std::uint32_t entry_size;
        std::uint32_t count;
        std::uint32_t* doorbell;  // It holds the low 16 bits of the count of entries ever posted.
    };

    // It takes the locks that it needs, and makes the rings if the queue pair has none yet.
    static WorkRings& of(QueuePair& queue_pair);

    explicit WorkRings(QpContext& owner);

    [[nodiscard]] const Ring& send_ring() const noexcept { return sends_; }
    [[nodiscard]] const Ring& receive_ring() const noexcept { return receives_; }

private:
    [[nodiscard]] ReceiveSource& receives() noexcept override { return *this; }
    void read_record() noexcept override;
    bool fetch(std::uint32_t outstanding) noexcept override;
    [[nodiscard]] bool is_busy() const noexcept override { return false; }
    void show(Work& /*work*/) noexcept override {}
    void rewind() noexcept override;
    void close() noexcept override;

    void start_after(std::uint32_t /*receives*/) noexcept override {}
    [[nodiscard]] std::uint32_t unread() const noexcept override;
    [[nodiscard]] std::uint32_t capacity() const noexcept override { return receives_.count; }
    [[nodiscard]] std::uint16_t position() const noexcept override { return 0; }
    void read(Receive& receive) noexcept override;
    void show(std::span<const ibv_sge> /*list*/) noexcept override {}

    void on_doorbell() noexcept;

    QpContext& owner_;
    Ring sends_;
    Ring receives_;
    ZeroedArray<std::byte> memory_;
    std::optional<Registers> registers_;
    std::optional<Doorbell> doorbell_;
    std::uint16_t next_send_ = 0;
    std::uint16_t rung_end_ = 0;
    std::uint16_t next_receive_ = 0;
};

}  // namespace anyverbs::nic::efa
