// What libmlx5's entry points share.
#pragma once

#include <infiniband/mlx5dv.h>

#include "abi/verbs/objects.hpp"
#include "nic/profiles/mlx5/profile.hpp"

namespace anyverbs::abi::mlx5 {

// Refuses what belongs to another kind of device.
template <class T>
T& on_mlx5(T& object) {
    object.device().require(nic::mlx5::is_mlx5(object.device()), "mlx5 direct verbs");
    return object;
}

inline nic::Context& mlx5_context(ibv_context* context) { return on_mlx5(context_of(context)); }

}  // namespace anyverbs::abi::mlx5
