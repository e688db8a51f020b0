// An mlx5 multi-packet receive queue. The library can neither post to one nor say which receive a completion is of, so
// this writes the ring itself, and follows the completions.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "api/forks.hpp"

namespace anyverbs::detail {

class MultiPacketRing {
public:
    MultiPacketRing(ibv_wq* queue, std::uint32_t stride_size, std::uint32_t strides);

    // Gives 0, EMSGSIZE for a receive that is not one piece of the right size, or ENOMEM.
    int post(const ibv_recv_wr& receive) noexcept;
    // Fills in the id, the length and the place of the queue's next completion.
    void describe(ibv_wc& completion) noexcept;
    // `reset` resets the queue. No post or poll comes in between.
    void start_over(const std::function<void()>& reset);

private:
    mlx5dv_rwq ring_{};
    std::uint32_t stride_size_;
    std::uint32_t strides_;
    Mutex mutex_;
    std::vector<std::uint64_t> ids_;
    std::uint32_t posted_ = 0;
    std::uint32_t finished_ = 0;
    std::uint32_t next_stride_ = 0;
};

}  // namespace anyverbs::detail
