// Writes send WQEs in ConnectX's format: for the mlx5dv builders, and to show the library's work in an exported ring.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "nic/profiles/mlx5/wqe_format.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic::mlx5 {

// The opcode that the work has, or would have, in a WQE.
std::uint8_t wqe_opcode(const Work& work) noexcept;

// `wqe` has room for the longest entry. The index is left at zero, as it is by all below. Gives the length.
std::uint32_t write_wqe(Work& work, TransportType transport, const Device& device, std::uint32_t qpn,
                        std::byte* wqe) noexcept;

// With no queue pair number or key.
mlx5_wqe_av address_vector(const Device& device, const Path& path) noexcept;

// `send_flags` are IBV_SEND_*.
void write_copy(CopyWqe& wqe, std::uint32_t qpn, unsigned send_flags, const ibv_sge& source,
                const ibv_sge& destination) noexcept;
// A UMR that enables the key as it is. The setters add to it.
void begin_umr(UmrWqe& wqe, std::uint32_t qpn, unsigned send_flags, std::uint32_t key) noexcept;
void set_umr_access(UmrWqe& wqe, std::uint32_t access) noexcept;
void set_umr_list(UmrWqe& wqe, std::span<const ibv_sge> entries) noexcept;
void set_umr_interleaved(UmrWqe& wqe, std::uint32_t rounds, std::span<const mlx5dv_mr_interleaved> entries) noexcept;

}  // namespace anyverbs::nic::mlx5
