// Answers `anyverbs top`. It lives while the link does, and is destroyed after the reactor has closed.
#pragma once

namespace anyverbs::nic {

class Engine;

class Status {
public:
    explicit Status(Engine& engine);
};

}  // namespace anyverbs::nic
