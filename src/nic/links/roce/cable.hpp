// Carries bursts one way, from one process to another, in shared memory.
//
// The memory is cut into chunks, which the writer fills in turn and takes back once the reader has left them. It takes
// the most recent first, so a cable touches only as much as has ever been in flight on it.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "nic/base/fifo.hpp"
#include "nic/base/system.hpp"
#include "nic/links/roce/medium.hpp"

namespace anyverbs::nic::roce {

struct Cable {
    static constexpr std::uint32_t format = 1;  // Change it with the layout.
    static constexpr std::uint32_t chunk_size = 1 << 16;
    static constexpr std::uint32_t chunks = 256;

    // The bytes of the burst follow it. With no length, it only says where the next one is.
    struct alignas(cache_line) Record {
        Addresses addresses;  // As the reader sees them.
        std::uint64_t due_ns;
        std::uint32_t length;
        std::uint32_t next;
        std::uint16_t packet_size;
        std::uint16_t source_port;
        bool is_late;  // It is not to be read before it is due.
    };

    // The number of records in the upper half, and the offset of the next in the lower.
    using Mark = std::uint64_t;

    alignas(apart) std::atomic<std::uint32_t> written;
    // Behind all that the reader has read and also answered.
    alignas(apart) std::atomic<Mark> settled;
    alignas(apart) std::atomic<bool> wants_waking;
    alignas(4096) std::array<std::byte, std::size_t{chunks} * chunk_size> bytes;

    [[nodiscard]] Record& at(std::uint32_t offset) noexcept {
        return *reinterpret_cast<Record*>(&bytes[offset % bytes.size()]);
    }
};

class CableWriter {
public:
    explicit CableWriter(const Descriptor& file) : memory_(file, sizeof(Cable)) {}

    // False if the cable is full.
    bool write(const Burst& burst, std::uint64_t latency_ns) noexcept;
    // After writing: whether the reader must be woken. It is true once for each time that it has asked.
    bool must_wake() noexcept;
    // For how long the oldest burst that the reader has not settled has been due.
    [[nodiscard]] std::uint64_t lag_ns() noexcept;

private:
    struct Spent {
        std::uint32_t chunk;
        std::uint32_t end;  // The count of records up to its last.
    };

    bool move_on() noexcept;

    Mapping memory_;
    Cable& cable_ = *memory_.as<Cable>();
    std::uint32_t count_ = 0;
    std::uint32_t offset_ = 0;
    std::uint32_t fresh_ = 1;  // No chunk from here on has been used.
    Fifo<Spent> spent_;
    std::array<std::uint8_t, Cable::chunks> free_{};
    std::uint32_t free_count_ = 0;
};

class CableReader {
public:
    explicit CableReader(const Descriptor& file) : memory_(file, sizeof(Cable)) {}

    // The next burst, or null. It stays valid until settle().
    [[nodiscard]] const Cable::Record* peek() noexcept;
    void pass() noexcept;
    // All that has been passed has been answered.
    void settle() noexcept;
    // To be followed by a fence and a last look. False if it had asked already.
    bool ask_to_be_woken() noexcept;

private:
    Mapping memory_;
    Cable& cable_ = *memory_.as<Cable>();
    std::uint32_t count_ = 0;
    std::uint32_t offset_ = 0;
    std::uint32_t settled_ = 0;
};

}  // namespace anyverbs::nic::roce
