// Queues made by DevX commands. Offsets are written out, so that the tests do not share a mistake with the NIC's table.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "mlx5/rings.hpp"

namespace anyverbs::test {

// In bits.
struct Field {
    unsigned offset;
    unsigned width;
};

constexpr Field operator+(unsigned start, Field field) { return {start + field.offset, field.width}; }

namespace at {
inline constexpr Field status{0, 8};
inline constexpr Field syndrome{0x20, 32};
inline constexpr Field op_mod{0x30, 16};
inline constexpr Field number{0x48, 24};
inline constexpr Field opt_param_mask{0x80, 32};
inline constexpr unsigned context = 0x80;
inline constexpr unsigned qpc = 0xc0;
inline constexpr unsigned path = qpc + 0xc0;
inline constexpr Field state = qpc + Field{0, 4};
inline constexpr Field st = qpc + Field{8, 8};
inline constexpr Field pd = qpc + Field{0x28, 24};
inline constexpr Field mtu = qpc + Field{0x40, 3};
inline constexpr Field log_msg_max = qpc + Field{0x43, 5};
inline constexpr Field log_sq_size = qpc + Field{0x51, 4};
inline constexpr Field uar_page = qpc + Field{0x68, 24};
inline constexpr Field user_index = qpc + Field{0x88, 24};
inline constexpr Field remote_qpn = qpc + Field{0xa8, 24};
inline constexpr Field log_sra_max = qpc + Field{0x388, 3};
inline constexpr Field cqn_snd = qpc + Field{0x3e8, 24};
inline constexpr Field atomic_mode = qpc + Field{0x48c, 4};
inline constexpr Field rights = qpc + Field{0x490, 3};  // Read, write and atomic.
inline constexpr Field dbr_addr = qpc + Field{0x500, 64};
inline constexpr Field wq_umem_offset{0x800, 64};
}  // namespace at

// The input or the output of a command.
struct Mailbox {
    explicit Mailbox(std::size_t length, unsigned opcode = 0);

    Mailbox& set(Field field, std::uint64_t value);
    [[nodiscard]] std::uint64_t get(Field field) const;

    std::vector<std::uint8_t> bytes;
};

struct Answer {
    [[nodiscard]] unsigned status() const { return output.get(at::status); }

    int error;
    Mailbox output;
};

Answer ask(const Device& device, const Mailbox& input, std::size_t output_length = 4112);

struct DestroyDevx {
    void operator()(mlx5dv_devx_obj* object) const;
    void operator()(mlx5dv_devx_umem* umem) const;
    void operator()(mlx5dv_devx_uar* uar) const { mlx5dv_devx_free_uar(uar); }
    void operator()(mlx5dv_devx_event_channel* channel) const { mlx5dv_devx_destroy_event_channel(channel); }
};
template <class T>
using Devx = std::unique_ptr<T, DestroyDevx>;

struct Created : Answer {
    Created(const Device& device, const Mailbox& input);

    [[nodiscard]] std::uint32_t number() const { return output.get(at::number); }
    // These two fill in the object's number.
    [[nodiscard]] Answer modify(Mailbox input) const;
    [[nodiscard]] Answer query(unsigned opcode) const;

    Devx<mlx5dv_devx_obj> object;
};

// Its last 64 bytes are for a doorbell record.
struct Umem : Mapping {
    Umem(const Device& device, std::size_t ring_length, unsigned access = IBV_ACCESS_LOCAL_WRITE);

    [[nodiscard]] std::size_t record_offset() const { return size() - 64; }
    [[nodiscard]] __be32* record() const { return reinterpret_cast<__be32*>(data() + record_offset()); }

    Devx<mlx5dv_devx_umem> umem;
};

std::uint32_t number_of(ibv_pd* pd);
std::uint32_t number_of(ibv_srq* srq);
Devx<mlx5dv_devx_uar> allocate_uar(const Device& device);

struct CqShape {
    unsigned log_size = 8;
    bool collapsed = false;
    bool ignores_overrun = false;
};

struct DevxCq {
    DevxCq(const Device& device, const mlx5dv_devx_uar& uar, CqShape shape = {});

    Umem memory;
    Mailbox command;
    Created created;
    CompletionRing ring;
};

struct QpShape {
    bool initiator = false;
    unsigned log_send_blocks = 6;
    std::optional<std::uint32_t> shared_queue;  // Without one it has a ring of 64 receives.
    std::uint32_t user_index = 0;
    std::optional<std::uint32_t> receive_cq;  // Without one it uses that of its sends.
};

struct DevxQp {
    DevxQp(const Device& on, const mlx5dv_devx_uar& uar, std::uint32_t cq, QpShape shape = {});

    [[nodiscard]] std::uint32_t number() const { return created.number(); }
    // As NVSHMEM's IBGDA fills them in.
    [[nodiscard]] Mailbox transition(ibv_qp_state to, const Address& peer) const;
    void connect(const Address& peer, Here here = Here()) const;
    [[nodiscard]] Wqe wqe(std::uint8_t opcode, std::uint8_t flags = signal_bit) const {
        return {number(), opcode, flags};
    }
    void receive(const ibv_sge& piece);

    const Device& device;
    Umem memory;
    Mailbox command;
    Created created;
    SendRing sends;
    std::uint32_t receives = 0;
};

// A shared receive queue of 16 entries, each with one buffer.
void write_receive(Bytes place, const ibv_sge& piece, __be32* record, std::uint32_t count);

struct DevxRmp {
    DevxRmp(const Device& device, bool cyclic);

    void receive(unsigned slot, const ibv_sge& piece, unsigned next_slot);

    Umem memory;
    Mailbox command;
    Created created;
    std::uint32_t receives = 0;
};

Mailbox describe_dct(const Device& device, std::uint32_t cq, std::uint32_t shared_queue);

struct KeyEntry {
    std::uint32_t key;
    std::uint64_t address;
    std::uint32_t length;
};
// With all rights. `mode` is 1 for a UMEM, 2 for a list and 3 for a list of equal entries.
Mailbox describe_key(const Device& device, unsigned mode, std::uint64_t start, std::uint64_t length,
                     const std::vector<KeyEntry>& entries = {});

// An RC queue pair with one completion queue, and memory.
struct DevxSide {
    explicit DevxSide(CqShape cq_shape = {}, QpShape qp_shape = {});

    [[nodiscard]] Card card() const { return {device.address(qp.number()), memory.remote()}; }
    void connect(Channel& other);
    // `field` has that value in every transition of both.
    void connect_twins(Field field = at::op_mod, std::uint64_t value = 0);
    // Posts it, and gives its completion.
    Cqe run(const Wqe& wqe, unsigned opcode = MLX5_CQE_REQ, Here here = Here());

    Device device;
    Region memory{device.pd.get(), std::size_t{64} * kib};
    Devx<mlx5dv_devx_uar> uar = allocate_uar(device);
    DevxCq cq;
    DevxQp qp;
    DevxQp twin{device, *uar, cq.created.number()};
    Card peer{};
};

// In a child process, with a queue pair that is connected to its twin.
void with_devx(const std::function<void(DevxSide&)>& play, CqShape cq_shape = {});

}  // namespace anyverbs::test
