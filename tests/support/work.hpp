// Work requests and their completions.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <vector>

#include "support/device.hpp"

namespace anyverbs::test {

using Pieces = std::vector<ibv_sge>;

// A send queue request, signalled unless told otherwise.
class Work {
public:
    Work(ibv_wr_opcode opcode, Pieces pieces);

    Work& id(std::uint64_t id);
    Work& flag(unsigned flags);
    Work& unsignalled();
    Work& from(Pieces pieces);
    Work& to(Remote remote);
    Work& to(ibv_ah* ah, std::uint32_t qp_number, std::uint32_t qkey);
    Work& to_srq(std::uint32_t srq_number);
    Work& immediate(std::uint32_t value);  // In host order.
    Work& operands(std::uint64_t compare_or_add, std::uint64_t swap = 0);
    Work& invalidating(std::uint32_t key);
    Work& binding(ibv_mw* window, std::uint32_t key, const ibv_mw_bind_info& range);

    // Points into this object.
    ibv_send_wr& request();
    // Through ibv_post_send; returns its result.
    int post(ibv_qp* qp);
    // Adds the request to a batch opened with ibv_wr_start.
    void build(ibv_qp_ex* qp);

private:
    void build_operation(ibv_qp_ex* qp) const;

    ibv_send_wr request_{};
    Pieces pieces_;
};

int post_receive(ibv_qp* qp, Pieces pieces, std::uint64_t id = 0);
int post_receive(ibv_srq* srq, Pieces pieces, std::uint64_t id = 0);

// Waits for the next completion.
ibv_wc next(ibv_cq* cq, Here here = Here());
// The same, and gives up unless it has this status.
ibv_wc next(ibv_cq* cq, ibv_wc_status status, Here here = Here());
bool stays_empty(ibv_cq* cq);

// Waits for the next event on a completion channel and acknowledges it.
ibv_cq* next_notified(ibv_comp_channel* channel, Here here = Here());

}  // namespace anyverbs::test
