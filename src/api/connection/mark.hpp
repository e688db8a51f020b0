// A flush in steps, for the Python module. Connection::try_flush() starts afresh at each call, so it may never succeed
// while another thread sends.
#pragma once

#include "anyverbs/connection.hpp"

namespace anyverbs::detail {

// How much had been started and sent at some moment.
struct Mark {
    Ticket operations;
    std::uint64_t messages;
    std::uint64_t long_messages;
};

Mark mark_of(const Connection& connection);
// Whether all of that has finished or arrived. It does not wait.
bool try_flush_to(const Connection& connection, const Mark& mark);

}  // namespace anyverbs::detail
