// The local buffers of work, whether it came as a request or as a WQE in a vendor's format.
#pragma once

#include <array>
#include <span>

#include "nic/transport/qp_context.hpp"

namespace anyverbs::nic::check {

// With the control lock. The result holds until the next call.
inline std::span<const ibv_sge> buffers_of(const QpContext& owner, Work& work) noexcept {
    if (is_local(work.operation) || work.is_inline || work.length == 0) return {};
    if (!rarely(work.is(Work::wqe))) return work.sges();
    static std::array<ibv_sge, max_sge_count> list;
    return {list.data(), owner.wqe_format().list_buffers(work, list.data())};
}

}  // namespace anyverbs::nic::check
