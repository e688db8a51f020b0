// The whole C++ API. docs/cpp.md is its reference.
//
// Programs include this header, or one of those beside it for one part. The folders hold what those are built from,
// and each includes only the ones above it here:
//   base/        owners, flags and the exception
//   kernel/      what CUDA kernels run; it includes no other folder
//   verbs/       the verbs objects, and the connection manager
//   vendors/     what only ConnectX or only EFA has
//   connection/  the batches and tensors that a Connection moves
#pragma once

#include "anyverbs/backend.hpp"
#include "anyverbs/base/error.hpp"
#include "anyverbs/base/types.hpp"
#include "anyverbs/connection.hpp"
#include "anyverbs/connection/batch.hpp"
#include "anyverbs/connection/tensors.hpp"
#include "anyverbs/endpoint.hpp"
#include "anyverbs/ethernet.hpp"
#include "anyverbs/fault.hpp"
#include "anyverbs/triggered.hpp"
#include "anyverbs/vendors/efa.hpp"
#include "anyverbs/vendors/mlx5.hpp"
#include "anyverbs/verbs/address.hpp"
#include "anyverbs/verbs/cm.hpp"
#include "anyverbs/verbs/completion.hpp"
#include "anyverbs/verbs/device.hpp"
#include "anyverbs/verbs/memory.hpp"
#include "anyverbs/verbs/queue_pair.hpp"
#include "anyverbs/verbs/work.hpp"
