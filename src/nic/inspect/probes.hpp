// Programs find out what a device can do by trying. Such a refusal is no failure, and only what the program does next
// tells the two apart, so its explanation is held until then.
#pragma once

#include <cstdint>
#include <string_view>

namespace anyverbs::nic {

enum class Probe : std::uint8_t {
    question,  // Printed only if the process fails before it has made anything more.
    attempt,   // Printed also if it ends well, or lets two seconds pass, without having made anything more.
    survey,    // An attempt at something that the device lacks. It becomes a question if the program clears up.
};

void hold_explanation(Probe probe, std::string_view line) noexcept;
// The program has made an object, and so has got past whatever was refused.
void excuse_probes() noexcept;
// The program has freed a protection domain, as it does when it has learnt what a device can do.
void end_surveys() noexcept;

}  // namespace anyverbs::nic
