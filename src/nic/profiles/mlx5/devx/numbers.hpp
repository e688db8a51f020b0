// The objects that a command names by number, whether verbs or DevX have made them. These take the control lock, and
// refuse a number that the context does not have.
#pragma once

#include <cstdint>

#include "nic/objects/shared_receive_queue.hpp"
#include "nic/profiles/mlx5/devx/command.hpp"
#include "nic/profiles/mlx5/uar.hpp"
#include "nic/profiles/mlx5/umem.hpp"

namespace anyverbs::nic::mlx5::devx {

Use<ProtectionDomain> domain_in(Context& context, Input input, const Field& field);
Use<CompletionQueue> completion_queue_in(Context& context, Input input, const Field& field);
Use<SharedReceiveQueue> shared_queue_in(Context& context, Input input, const Field& field);
Use<Uar> uar_in(Context& context, Input input, const Field& field);

struct UmemUse {
    const char* what;
    std::uint64_t length;
    std::uint32_t alignment;
    bool is_written;
    bool is_for_key = false;
};
UmemPlace place_in(Context& context, Input input, const Field& umem, const Field& offset, const UmemUse& use);
UmemPlace record_in(Context& context, Input input, const Field& umem, const Field& offset);

}  // namespace anyverbs::nic::mlx5::devx
