// Whose code a finding is about, and whether the user wants to hear of it.
#pragma once

#include <span>
#include <string>

#include "nic/inspect/check/symbols.hpp"
#include "settings/findings.hpp"
#include "settings/suppressions.hpp"

namespace anyverbs::nic::check {

// The innermost frame that is not of libc, nor an inline function of the verbs headers. Null if there is none.
const Frame* caller_in(std::span<const Frame> frames) noexcept;
// Its file and line, or else its module and offset.
std::string place_of(const Frame& frame);
// What tells it from other frames: its function, or else its place.
std::string name_of(const Frame& frame);
// Whether the user can change that code: its source is here, or it is in a program that is not the system's.
bool is_users(const Frame& frame);

bool is_suppressed(std::span<const settings::Suppression> suppressions, settings::FindingKind kind,
                   std::span<const Frame> frames);

}  // namespace anyverbs::nic::check
