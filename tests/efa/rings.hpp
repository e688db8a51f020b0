// Drives EFA's rings by loads and stores alone, as libfabric does. Offsets are written out, so that the tests do not
// share a mistake with the NIC's structs.
#pragma once

#include <array>

#include "efa/station.hpp"

namespace anyverbs::test {

// Its numbers are little-endian.
struct RingEntry {
    RingEntry& set(std::size_t offset, std::size_t width, std::uint64_t value);
    [[nodiscard]] std::uint64_t get(std::size_t offset, std::size_t width) const;

    // These are for a send ring.
    RingEntry& buffer(const ibv_sge& piece);
    RingEntry& inline_data(Bytes data);
    RingEntry& remote(Remote place, std::uint32_t length);
    RingEntry& immediate(std::uint32_t value);

    // These are for a completion.
    [[nodiscard]] unsigned id() const { return get(0, 2); }
    [[nodiscard]] unsigned status() const { return get(2, 1); }
    [[nodiscard]] unsigned flags() const { return get(3, 1) & ~1U; }

    std::array<std::uint8_t, 128> bytes{};
};

enum class RingOperation : std::uint8_t { send, read, write };

class DirectCq {
public:
    explicit DirectCq(ibv_cq* cq);

    [[nodiscard]] bool ready() const;
    RingEntry take(Here here = Here());
    void ring(bool arm) const;

    newer::Ring view{};
    std::uint32_t consumed = 0;
    std::uint32_t events = 0;
};

struct DirectPath {
    explicit DirectPath(const Station& of);

    // To the station's peer.
    [[nodiscard]] RingEntry entry(RingOperation operation, std::uint16_t id = 0) const;
    // The phase is added to what the entry has.
    void write(RingEntry entry);
    void ring() const;
    RingEntry run(const RingEntry& entry, Here here = Here());
    void receive(const Pieces& pieces, std::uint16_t id = 0);

    const Station& station;
    newer::Ring sends{};
    newer::Ring receives{};
    std::uint32_t sends_posted = 0;
    std::uint32_t receives_posted = 0;
    DirectCq sent;
    DirectCq received;
};

}  // namespace anyverbs::test
