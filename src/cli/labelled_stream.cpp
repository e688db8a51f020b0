#include "cli/labelled_stream.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

#include "cli/child.hpp"

namespace anyverbs::cli {
namespace {

constexpr std::size_t longest_line = 1 << 20;  // A longer one is passed on in parts.
constexpr int last_reads = 64;                 // A process that is left behind may write for ever.

// False if nobody reads it any more.
bool write_all(int target, std::string_view text) {
    while (!text.empty()) {
        const ssize_t count = write(target, text.data(), text.size());
        if (count < 0 && errno != EAGAIN) return false;
        if (pollfd room{target, POLLOUT, 0}; count < 0) poll(&room, 1, -1);
        text.remove_prefix(std::max<ssize_t>(count, 0));
    }
    return true;
}

void close_if_open(int& descriptor) {
    if (descriptor >= 0) close(std::exchange(descriptor, -1));
}

}  // namespace

LabelledStream::LabelledStream(std::string label, int target) : label_(std::move(label)), target_(target) {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe for each host. Raise the limit with `ulimit -n`");
    reading_ = ends[0];
    writing_ = ends[1];
    fcntl(reading_, F_SETFL, O_NONBLOCK);
}

LabelledStream::~LabelledStream() {
    close_if_open(reading_);
    close_if_open(writing_);
}

void LabelledStream::connect() const { dup2(writing_, target_); }

void LabelledStream::let_go_of_other_end() { close_if_open(writing_); }

bool LabelledStream::pump() {
    std::array<char, 16384> bytes;
    const ssize_t count = reading_ >= 0 ? read(reading_, bytes.data(), bytes.size()) : -1;
    if (count < 0) return false;
    unfinished_.append(bytes.data(), count);
    if (count == 0) close_if_open(reading_);
    pass_on(count == 0 || unfinished_.size() >= longest_line);
    return count != 0;
}

void LabelledStream::finish() {
    for (int left = last_reads; left != 0 && pump();) --left;
    pass_on(true);
    close_if_open(reading_);
}

// If our reader has gone, closing the pipe lets the program find that out as it would have.
void LabelledStream::pass_on(bool partial_line_too) {
    if (partial_line_too && !unfinished_.empty() && unfinished_.back() != '\n') unfinished_ += '\n';
    std::string lines;
    std::size_t start = 0;
    for (std::size_t end = 0; (end = unfinished_.find('\n', start)) != std::string::npos; start = end + 1)
        lines.append(label_).append(unfinished_, start, end + 1 - start);
    unfinished_.erase(0, start);
    if (!write_all(target_, lines)) close_if_open(reading_);
}

}  // namespace anyverbs::cli
