// Lets an example run alone: it forks its two sides, and gives them a socket for what real programs would pass on a
// command line or over TCP. No RDMA is done here.
#pragma once

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <stdexcept>

class Line {
public:
    explicit Line(int socket) : socket_(socket) {}

    template <class Value>
    void tell(const Value& value) const {
        if (send(socket_, &value, sizeof value, MSG_NOSIGNAL) < 0) throw std::runtime_error("the other side has gone");
    }
    template <class Value>
    [[nodiscard]] Value hear() const {
        Value value{};
        if (recv(socket_, &value, sizeof value, 0) <= 0) throw std::runtime_error("the other side has gone");
        return value;
    }
    // Returns when both sides have got here.
    void meet() const {
        tell('.');
        static_cast<void>(hear<char>());
    }

private:
    int socket_;
};

// Returns an exit status, in both processes.
inline int in_two_processes(void (*first)(Line), void (*second)(Line)) {
    std::array<int, 2> ends{};
    const pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0 ? fork() : -1;
    if (child < 0) {
        std::perror("cannot start a second process");
        return 1;
    }
    const int own = child == 0 ? 1 : 0;
    close(ends[1 - own]);
    bool failed = false;
    try {
        (child == 0 ? second : first)(Line(ends[own]));
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        failed = true;
    }
    close(ends[own]);
    int status = 0;
    if (child != 0) waitpid(child, &status, 0);
    return failed || status != 0 ? 1 : 0;
}
