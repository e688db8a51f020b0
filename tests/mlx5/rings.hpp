// Drives exported queues by loads and stores alone. Offsets are written out, so that the tests do not share a mistake
// with the structs of mlx5dv.h that the NIC may use.
#pragma once

#include <array>

#include "mlx5/party.hpp"

namespace anyverbs::test {

inline constexpr std::uint8_t signal_bit = 0x08;
inline constexpr std::uint8_t solicit_bit = 0x02;
inline constexpr std::size_t block_size = 64;

std::uint64_t big_endian(Bytes bytes, std::size_t offset, std::size_t width);
inline Bytes bytes_at(void* start, std::size_t size) { return {static_cast<std::uint8_t*>(start), size}; }

// A work queue entry. Add its segments in order.
class Wqe {
public:
    // With the address of the party's peer, where its transport needs one.
    Wqe(const Party& from, std::uint8_t opcode, std::uint8_t flags = signal_bit, std::uint32_t immediate = 0);
    Wqe(std::uint32_t qp_number, std::uint8_t opcode, std::uint8_t flags = signal_bit, std::uint32_t immediate = 0);

    Wqe& toward(ibv_ah* route, std::uint32_t qp_number, std::uint64_t key = test_dc_key);
    // For a masked atomic of that many bytes: swap, compare and their masks, or the addend and the boundaries.
    Wqe& masked(std::size_t width, std::initializer_list<std::uint64_t> words);
    Wqe& remote(Remote remote);
    Wqe& operands(std::uint64_t swap_or_add, std::uint64_t compare = 0);
    Wqe& pointer(const ibv_sge& piece);
    Wqe& inline_data(Bytes data);
    Wqe& put(std::uint64_t value, std::size_t width);
    Wqe& set(std::size_t offset, std::uint64_t value, std::size_t width);

    // As the control segment states it, right or wrong.
    [[nodiscard]] std::uint32_t blocks() const;
    Bytes bytes() { return bytes_; }

private:
    Wqe& count_units();

    std::vector<std::uint8_t> bytes_;
};

struct Cqe {
    [[nodiscard]] std::uint64_t field(std::size_t offset, std::size_t width) const;
    [[nodiscard]] unsigned opcode() const { return field(63, 1) >> 4U; }
    [[nodiscard]] unsigned scatter() const { return field(63, 1) & 0xcU; }
    [[nodiscard]] unsigned counter() const { return field(60, 2); }
    [[nodiscard]] unsigned qp_number() const { return field(57, 3); }
    [[nodiscard]] unsigned send_opcode() const { return field(56, 1); }
    [[nodiscard]] unsigned syndrome() const { return field(55, 1); }
    [[nodiscard]] unsigned length() const { return field(44, 4); }
    [[nodiscard]] unsigned immediate() const { return field(36, 4); }
    // Where the scatter bits say that the payload is.
    [[nodiscard]] Bytes payload() const { return Bytes(bytes).subspan(scatter() == 0x8 ? 0 : 64, length()); }

    mutable std::array<std::uint8_t, 128> bytes{};  // A 64-byte entry fills the second half.
};

// Each of these takes over where the doorbell records say that the library stopped.
class CompletionRing {
public:
    explicit CompletionRing(ibv_cq* cq);
    explicit CompletionRing(const mlx5dv_cq& of) : view(of) {}

    [[nodiscard]] Bytes entry(std::uint32_t number) const;
    [[nodiscard]] bool ready() const;
    [[nodiscard]] bool stays_empty() const;
    // Waits for the next entry and leaves it in the ring.
    Cqe peek(Here here = Here()) const;
    Cqe take(Here here = Here());
    // The same, and gives up unless it has this opcode.
    Cqe take(unsigned opcode, Here here = Here());
    void arm(bool solicited_only = false);

    mlx5dv_cq view{};
    std::uint32_t consumed = 0;
    std::uint32_t events = 0;  // Count each one: the next request to arm carries the number.
};

class SendRing {
public:
    explicit SendRing(ibv_qp* qp);
    SendRing(const mlx5dv_qp& of, std::uint32_t qp_number) : view(of), qp_number_(qp_number) {}

    // Returns the index of its first block.
    unsigned write(Wqe wqe);
    void record() const;
    void ring(bool blue_flame = false);
    unsigned post(const Wqe& wqe);

    mlx5dv_qp view{};
    std::uint32_t produced = 0;

private:
    [[nodiscard]] Bytes block(std::uint32_t index) const;

    std::uint32_t qp_number_;
    std::uint32_t last_ = 0;
    std::uint32_t register_offset_ = 0;
};

// The party's receive queue, shared or not.
class ReceiveRing {
public:
    explicit ReceiveRing(const Party& party);

    // Returns the counter that its completion will carry.
    unsigned post(const Pieces& pieces);
    // A shared queue's slot goes back to the end of its list.
    void recycle(unsigned slot);

    Bytes::pointer start;
    std::uint32_t stride;
    __be32* record;
    std::optional<mlx5dv_srq> shared;

private:
    std::uint32_t count_ = 0;
    std::uint32_t posted_;
};

struct Rings {
    explicit Rings(const Party& party)
        : sends(party.qp.get()), receives(party), sent(party.send_cq.get()), received(party.receive_cq.get()) {}
    SendRing sends;
    ReceiveRing receives;
    CompletionRing sent;
    CompletionRing received;
};

mlx5dv_qp view_of(ibv_qp* qp);
Bytes address_vector_of(ibv_ah* ah);
std::uint32_t load_record(const __be32* word);

}  // namespace anyverbs::test
