// Explanations that have to look further than the place that failed. All of it needs the engine's lock.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/inspect/explain.hpp"
#include "nic/memory/key_record.hpp"
#include "nic/transport/responder_record.hpp"
#include "nic/transport/work.hpp"

namespace anyverbs::nic {

class QueuePair;

// What a refusal's verdict tells a requester on the same host.
constexpr std::uint8_t detail_of(KeyFault fault) noexcept { return static_cast<std::uint8_t>(fault); }
constexpr std::uint8_t detail_of(Objection objection) noexcept { return 0x40 | static_cast<std::uint8_t>(objection); }
inline constexpr std::uint8_t receive_too_short = 0x80;

// "RDMA write", "IBV_EVENT_QP_FATAL".
const char* name_of(Operation operation) noexcept;
const char* name_of(ibv_event_type event) noexcept;

// In decimal, as the C++ API gives it too.
inline ShortText<24> wr_id_text(std::uint64_t wr_id) noexcept { return ShortText<24>().add("{}", wr_id); }

// `record` may be null, if it is another process's and cannot be seen.
Line describe_key_fault(KeyFault fault, const KeyUse& use, const KeyRecord* record) noexcept;
Line describe_objection(Objection objection, const ResponderRecord* record, const Request& request) noexcept;
// `at_least` is for when only a packet's length shows the sender's.
Line describe_other_mtu(std::uint32_t own_bytes, std::uint32_t sender_bytes, bool at_least = false) noexcept;

// These are about the work that `request` was made from.
Line describe_peer(const QueuePair& owner, const Work& work) noexcept;
Line why_refused(const Request& request, Verdict verdict) noexcept;
Line why_silent(const QueuePair& owner, const Work& work, const Request& request) noexcept;

}  // namespace anyverbs::nic
