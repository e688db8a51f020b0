// Which refusals of control calls are probes, and what shows that a program has got past a setback: see base/held.hpp.
#pragma once

#include <optional>

#include "nic/base/held.hpp"

namespace anyverbs::nic {

class Core;

// Nothing if only a mistake can have caused it.
std::optional<Setback> as_probe(const char* call, int code, bool over_limit) noexcept;

// That control call has succeeded.
void note_success(const char* call) noexcept;
// The program has made an object, and so has got past whatever was refused.
void excuse_probes() noexcept;
// A peer has answered a connection request.
void note_connection() noexcept;
// The program has freed a protection domain.
void end_surveys() noexcept;
// On the NIC thread, once a second, under the control lock.
void review_setbacks(Core& core) noexcept;

}  // namespace anyverbs::nic
