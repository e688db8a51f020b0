// What the tests of triggered queues see of the rings, and the transports that they run on.
#pragma once

#include <infiniband/mlx5dv.h>

#include "side.hpp"

namespace anyverbs::test {

// For work that is never fired.
inline constexpr Slice here{0x0102030405060708, 8, 0x0a0b0c0d};
inline constexpr RemoteBuffer there{0x1112131415161718, 64, 0x1a1b1c1d};

struct Rings {
    explicit Rings(const triggered::QueuePair& owner) {
        mlx5dv_obj object{.qp = {owner.raw(), &pair}, .cq = {owner.sends().raw(), &completions}};
        must(verbs_function<decltype(mlx5dv_init_obj)>("mlx5dv_init_obj")(&object, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
    }
    // By its index in 16-byte units.
    template <class Segment>
    [[nodiscard]] const Segment& at(std::size_t unit) const {
        return *reinterpret_cast<const Segment*>(static_cast<const char*>(pair.sq.buf) + 16 * unit);
    }

    mlx5dv_qp pair{};
    mlx5dv_cq completions{};
};

class EachTransport : public testing::TestWithParam<Transport> {};  // sends_test.cpp names them.

}  // namespace anyverbs::test
