// The Python classes Work and Receive: requests of the C++ API, with all that they point to.
#pragma once

#include "ledger.hpp"

namespace anyverbs::python {

struct HeldWork : Request {
    Work work;
};

struct HeldReceive : Request {
    Pieces into;
};

}  // namespace anyverbs::python
