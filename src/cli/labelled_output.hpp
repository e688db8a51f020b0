// Passes on what programs write to pipes, in whole lines that each begin with a label. It never waits for its own
// reader: while that is slow, it leaves the pipes unread, so that the programs wait instead.
#pragma once

#include <poll.h>

#include <deque>
#include <list>
#include <string>

#include "cli/sockets.hpp"

namespace anyverbs::cli {

class LabelledOutput {
public:
    LabelledOutput();

    // `target` is a descriptor of ours. Gives the end of a new pipe, for the program.
    OpenFile add(std::string label, int target);
    // A line for the standard error, behind what the programs have written so far.
    void say(const std::string& line);
    // Takes what is left in the pipes, and closes them.
    void finish();

    // Call advance() when this is ready.
    [[nodiscard]] pollfd awaited() const;
    void advance();

    [[nodiscard]] bool is_written() const { return backlog_.empty(); }
    // The errno of the first write that failed, or zero.
    [[nodiscard]] int error() const { return error_; }

private:
    struct Stream {
        std::string label;
        int target;
        OpenFile pipe;
        std::string unfinished;
    };
    struct Piece {
        int target;
        std::string text;
        std::size_t written = 0;
    };

    bool take(Stream& stream);
    void queue_lines(Stream& stream, bool partial_line_too);
    void write_some();

    OpenFile events_;
    std::list<Stream> streams_;
    std::deque<Piece> backlog_;
    int error_ = 0;
};

}  // namespace anyverbs::cli
