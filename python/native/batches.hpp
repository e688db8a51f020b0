// From the arguments of a connection's write() and read() to a Batch.
#pragma once

#include "ledger.hpp"

namespace anyverbs::python {

// `request` gets the id, and all that must live until the batch has finished.
Batch to_batch(Request& request, bool writes, nb::handle local, nb::handle remote, const nb::dict& options);

}  // namespace anyverbs::python
