// Explanations that have to look further than the place that failed. All of it needs the control lock.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/base/explain.hpp"
#include "nic/protocol/causes.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/responder_record.hpp"
#include "nic/protocol/work.hpp"

namespace anyverbs::nic {

class QpContext;

// These are about the work that `request` was made from.
Line describe_peer(const QpContext& owner, const Work& work) noexcept;
Line why_refused(const QpContext& owner, const Request& request, Verdict verdict) noexcept;
Line why_silent(const QpContext& owner, const Work& work, const Request& request) noexcept;

}  // namespace anyverbs::nic
