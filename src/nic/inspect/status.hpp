// Answers `anyverbs top`. It lives while the link does, and is destroyed after the reactor has closed.
#pragma once

#include <optional>

#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/inspect/count_reporter.hpp"

namespace anyverbs::nic {

class Registry;

class StatusServer {
public:
    StatusServer(Registry& registry, const CountReporter& reporter);

private:
    void listen();
    void answer();

    Registry& registry_;
    const CountReporter& reporter_;
    Descriptor listener_;
    std::optional<Watch> watch_;
    Timer pause_;
};

}  // namespace anyverbs::nic
