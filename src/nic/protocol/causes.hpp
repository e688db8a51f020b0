// The words for what the rules find.
#pragma once

#include <cstdint>

#include "nic/base/explain.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/protocol/setup.hpp"

namespace anyverbs::nic {

// "RDMA write", "IBV_EVENT_QP_FATAL".
const char* name_of(Operation operation) noexcept;
const char* name_of(ibv_event_type event) noexcept;

// In decimal, as the C++ API gives it too.
inline ShortText<24> wr_id_text(std::uint64_t wr_id) noexcept { return ShortText<24>().add("{}", wr_id); }

// `record` may be null, if it is another process's and cannot be seen.
Line describe_key_fault(KeyFault fault, const KeyUse& use, const KeyRecord* record) noexcept;
Line describe_fault(RequestFault fault, const ResponderRecord* record, const Request& request,
                    Setup of_responder) noexcept;
// `at_least` is for when only a packet's length shows the sender's.
Line describe_other_mtu(std::uint32_t own_bytes, std::uint32_t sender_bytes, bool at_least = false) noexcept;

const char* name_of(ibv_qp_state state) noexcept;

}  // namespace anyverbs::nic
