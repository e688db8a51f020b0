// Answers `anyverbs top`. It lives while the link does, and is destroyed after the reactor has closed.
#pragma once

#include <optional>

#include "nic/base/reactor.hpp"

namespace anyverbs::nic {

class Engine;

class Status {
public:
    explicit Status(Engine& engine);

private:
    void listen();
    void answer();

    Engine& engine_;
    Descriptor listener_;
    std::optional<Watch> watch_;
    Timer pause_;
};

}  // namespace anyverbs::nic
