// What the tests of the dynamically connected transport share.
#pragma once

#include "mlx5/party.hpp"

namespace anyverbs::test {

inline const Wishes dc{.kind = Kind::dc};

}  // namespace anyverbs::test
