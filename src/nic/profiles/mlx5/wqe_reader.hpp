// Turns a send WQE in ConnectX's format into work for the requester.
#pragma once

#include <cstdint>

#include "nic/memory/io_vector.hpp"
#include "nic/protocol/work.hpp"
#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::mlx5 {

// The WQE has been copied to work.data(). A malformed one is explained, and gives work that fails in its turn.
void read_wqe(Work& work, const QpContext& owner) noexcept;
[[gnu::cold]] void reject_wqe(Work& work, const QpContext& owner, const char* cause) noexcept;

// As KeyTable::resolve(), for the data segments of work that read_wqe() has accepted.
bool resolve_segments(Work& work, const QpContext& owner, std::uint32_t access, std::uint32_t offset,
                      std::uint32_t length, IoVector& iov) noexcept;

// As WqeFormat::list_buffers().
std::uint32_t list_buffers(const Work& work, ibv_sge* list) noexcept;

// Does that part of a memcpy or a DUMP. Explains a failure.
bool run_copy(Work& work, const QpContext& owner, std::uint32_t offset, std::uint32_t length) noexcept;

}  // namespace anyverbs::nic::mlx5
