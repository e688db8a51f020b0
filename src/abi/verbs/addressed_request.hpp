// What the setters of UD, XRC and DC addresses share.
#pragma once

#include "nic/objects/work_batch.hpp"

namespace anyverbs::abi {

// The request that an address is for. After a mistake it is a dummy.
inline nic::BuiltRequest& addressed_request(nic::WorkBatch& batch) noexcept {
    const ibv_wr_opcode opcode = batch.current().opcode;
    if (opcode == IBV_WR_BIND_MW || opcode == IBV_WR_LOCAL_INV) [[unlikely]] {
        batch.mistake(EINVAL,
                      "an address is set after ibv_wr_bind_mw or ibv_wr_local_inv, which take no setter. On ConnectX "
                      "that corrupts the send ring. Leave the setter out");
    }
    return batch.current();
}

}  // namespace anyverbs::abi
