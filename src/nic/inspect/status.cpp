#include "nic/inspect/status.hpp"

namespace anyverbs::nic {

Status::Status(Engine&) {}

}  // namespace anyverbs::nic
