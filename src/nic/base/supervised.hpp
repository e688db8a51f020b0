// The way to the `anyverbs run` that supervises this process.
#pragma once

#include <cstdint>

#include "settings/liberties.hpp"
#include "settings/run_record.hpp"

namespace anyverbs::nic {

// Null if there is none, or it cannot be reached.
settings::RunRecord* run_record() noexcept;

// --chaos has just done something that the NIC would otherwise not have done. A run that fails lists these.
void note_taken(settings::Liberty liberty) noexcept;
// By this process, a bit for each.
std::uint32_t liberties_taken() noexcept;

}  // namespace anyverbs::nic
