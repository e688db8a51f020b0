// The whole C++ API. docs/cpp.md is its reference.
#pragma once

#include "anyverbs/address.hpp"
#include "anyverbs/backend.hpp"
#include "anyverbs/base.hpp"
#include "anyverbs/cm.hpp"
#include "anyverbs/completion.hpp"
#include "anyverbs/connection.hpp"
#include "anyverbs/device.hpp"
#include "anyverbs/efa.hpp"
#include "anyverbs/endpoint.hpp"
#include "anyverbs/error.hpp"
#include "anyverbs/fault.hpp"
#include "anyverbs/memory.hpp"
#include "anyverbs/mlx5.hpp"
#include "anyverbs/queue_pair.hpp"
#include "anyverbs/triggered.hpp"
#include "anyverbs/work.hpp"
