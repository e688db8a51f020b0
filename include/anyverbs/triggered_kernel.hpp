// What kernels do to triggered queues. It is the same code under nvcc (compute capability 7.0 or later) and for CPU
// threads, and needs no library. Stream::hand_over() makes its values, which a kernel takes as arguments.
#pragma once

#include "anyverbs/kernel/list.hpp"
#include "anyverbs/kernel/queue.hpp"
