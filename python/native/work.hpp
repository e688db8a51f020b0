// The Python classes Work and Receive: requests of the C++ API, with all that they point to.
#pragma once

#include "ledger.hpp"

namespace anyverbs::python {

struct HeldWork : Request {
    Work work;

    [[nodiscard]] Ledger::Ending ending() const {
        const bool signaled = (work.raw().send_flags & IBV_SEND_SIGNALED) != 0;
        return signaled ? Ledger::Ending::with_earlier : Ledger::Ending::with_later;
    }
};

struct HeldReceive : Request {
    Pieces into;
};

}  // namespace anyverbs::python
