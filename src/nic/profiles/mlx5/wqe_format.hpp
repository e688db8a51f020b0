// The parts of ConnectX's send WQEs that mlx5dv.h leaves out, or declares in a form that C++ cannot nest.
#pragma once

#include <endian.h>
#include <infiniband/mlx5dv.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace anyverbs::nic::mlx5 {

inline constexpr std::uint32_t wqe_unit = 16;
inline constexpr std::uint32_t wqe_block = MLX5_SEND_WQE_BB;
inline constexpr std::uint32_t longest_wqe = 63 * wqe_unit;  // The control segment counts units in six bits.
inline constexpr std::uint32_t longest_entry = 1024;         // In a send ring. The library lets inline data fill it.
inline constexpr std::uint32_t longest_copy = 16 << 20;
inline constexpr std::uint8_t copy_opmod = 1;
inline constexpr std::uint8_t multi_packet_opmod = 1;  // Of TSO: its data is whole frames, of `mss` bytes each.
inline constexpr std::uint32_t most_umr_entries = 52;
inline constexpr std::uint16_t first_roce_source_port = 0xc000;
inline constexpr std::uint8_t wait_opcode = 0x0f;
inline constexpr std::uint8_t dump_opcode = 0x23;
inline constexpr std::uint8_t four_byte_opmod = 8;  // These two are of masked atomics.
inline constexpr std::uint8_t eight_byte_opmod = 9;

inline std::uint32_t wqe_length(const std::byte* wqe) noexcept {
    return (std::to_integer<std::uint32_t>(wqe[7]) & 63) * wqe_unit;
}

struct XrcSegment {
    __be32 shared_queue;
    std::array<std::uint8_t, 12> reserved;
};

// The header, if there is one, begins in its last two bytes.
struct EthernetSegment {
    std::array<std::uint8_t, 4> reserved1;
    std::uint8_t checksums;
    std::uint8_t reserved2;
    __be16 mss;
    std::array<std::uint8_t, 4> reserved3;
    __be16 header_length;
    std::array<std::byte, 2> header;
};
static_assert(offsetof(EthernetSegment, header) == offsetof(mlx5_wqe_eth_seg, inline_hdr_start));

struct WaitSegment {
    std::array<std::uint8_t, 8> reserved;
    __be32 index;
    __be32 completion_queue;
};

struct CopyWqe {
    mlx5_wqe_ctrl_seg control;
    std::array<std::uint8_t, wqe_unit> metadata;
    mlx5_wqe_data_seg source;
    mlx5_wqe_data_seg destination;
};

inline constexpr std::uint32_t repeat_block_kind = 0x400;  // Where an entry of a list has its key.

struct RepeatHeader {
    __be32 round_length;
    __be32 kind;
    __be32 rounds;
    __be16 reserved;
    __be16 entries;
};

struct UmrWqe {
    struct KeyContext {
        std::uint8_t free;
        std::uint8_t reserved1;
        std::uint8_t access_flags;
        std::uint8_t reserved2;
        __be32 qpn_mkey;
        std::array<std::uint8_t, 8> reserved3;
        __be64 start_addr;
        __be64 len;
        std::array<std::uint8_t, 32> reserved4;
    };
    union Entry {
        mlx5_wqe_umr_klm_seg klm;
        RepeatHeader repeat;
        mlx5_wqe_umr_repeat_ent_seg strided;
    };

    mlx5_wqe_ctrl_seg control;
    mlx5_wqe_umr_ctrl_seg umr;
    KeyContext key;
    std::array<Entry, most_umr_entries> entries;  // Only entry_count() of them are there.

    [[nodiscard]] bool changes(std::uint64_t field) const noexcept { return (be64toh(umr.mkey_mask) & field) != 0; }
    [[nodiscard]] std::uint32_t entry_count() const noexcept { return be16toh(umr.klm_octowords); }
};
inline constexpr std::uint32_t umr_header = offsetof(UmrWqe, entries);
static_assert(sizeof(UmrWqe::KeyContext) == sizeof(mlx5_wqe_mkey_context_seg) && umr_header == 128 &&
              offsetof(UmrWqe::KeyContext, len) == offsetof(mlx5_wqe_mkey_context_seg, len) &&
              sizeof(UmrWqe) <= longest_wqe);

struct UmrRight {
    std::uint32_t access;
    std::uint64_t mask;
    std::uint8_t flag;
};
inline constexpr std::array<UmrRight, 4> umr_rights{{
    {IBV_ACCESS_LOCAL_WRITE, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE,
     MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_LOCAL_WRITE},
    {IBV_ACCESS_REMOTE_READ, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ,
     MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ},
    {IBV_ACCESS_REMOTE_WRITE, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE,
     MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE},
    {IBV_ACCESS_REMOTE_ATOMIC, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC, MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC},
}};

// Hardware reads a length of zero as 2 GiB.
inline ibv_sge to_entry(const mlx5_wqe_data_seg& segment) noexcept {
    const std::uint32_t length = be32toh(segment.byte_count) & ~std::uint32_t{MLX5_INLINE_SEG};
    return {be64toh(segment.addr), length != 0 ? length : 1U << 31, be32toh(segment.lkey)};
}

inline mlx5_wqe_data_seg to_segment(const ibv_sge& entry) noexcept {
    return {htobe32(entry.length), htobe32(entry.lkey), htobe64(entry.addr)};
}

}  // namespace anyverbs::nic::mlx5
