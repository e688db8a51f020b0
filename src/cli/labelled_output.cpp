#include "cli/labelled_output.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <utility>

#include "cli/child.hpp"

namespace anyverbs::cli {
namespace {

constexpr std::size_t longest_line = 1 << 20;  // A longer one is passed on in parts.
constexpr int last_reads = 64;                 // A process that is left behind may write for ever.

}  // namespace

LabelledOutput::LabelledOutput() : events_(static_cast<int>(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"))) {}

OpenFile LabelledOutput::add(std::string label, int target) {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe for each host. Raise the limit with `ulimit -n`");
    OpenFile theirs(ends[1]);
    streams_.push_back({std::move(label), target, OpenFile(ends[0]), {}});
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    epoll_event event{.events = EPOLLIN, .data = {.ptr = &streams_.back()}};
    checked(epoll_ctl(events_.number, EPOLL_CTL_ADD, ends[0], &event), "epoll_ctl");
    return theirs;
}

void LabelledOutput::say(const std::string& line) {
    for (Stream& stream : streams_) take(stream);
    backlog_.push_back({STDERR_FILENO, "anyverbs: " + line + "\n"});
}

void LabelledOutput::finish() {
    for (Stream& stream : streams_) {
        for (int left = last_reads; left != 0 && take(stream);) --left;
        queue_lines(stream, true);
        stream.pipe = OpenFile();
    }
}

pollfd LabelledOutput::awaited() const {
    return is_written() ? pollfd{events_.number, POLLIN, 0} : pollfd{backlog_.front().target, POLLOUT, 0};
}

void LabelledOutput::advance() {
    if (!is_written()) return write_some();
    std::array<epoll_event, 64> ready{};
    const int count = epoll_wait(events_.number, ready.data(), ready.size(), 0);
    for (int i = 0; i < count; ++i) take(*static_cast<Stream*>(ready[i].data.ptr));
}

// False if there was nothing.
bool LabelledOutput::take(Stream& stream) {
    std::array<char, 16384> bytes;
    const ssize_t count = stream.pipe ? read(stream.pipe.number, bytes.data(), bytes.size()) : -1;
    if (count < 0) return false;
    stream.unfinished.append(bytes.data(), count);
    if (count == 0) stream.pipe = OpenFile();
    queue_lines(stream, count == 0 || stream.unfinished.size() >= longest_line);
    return count != 0;
}

void LabelledOutput::queue_lines(Stream& stream, bool partial_line_too) {
    std::string& text = stream.unfinished;
    if (partial_line_too && !text.empty() && text.back() != '\n') text += '\n';
    std::string lines;
    std::size_t start = 0;
    for (std::size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1)
        lines.append(stream.label).append(text, start, end + 1 - start);
    text.erase(0, start);
    if (!lines.empty()) backlog_.push_back({stream.target, std::move(lines)});
}

// A pipe that is ready takes PIPE_BUF bytes without a wait.
void LabelledOutput::write_some() {
    Piece& piece = backlog_.front();
    const int target = piece.target;
    const ssize_t count =
        write(target, &piece.text[piece.written], std::min<std::size_t>(piece.text.size() - piece.written, PIPE_BUF));
    if (count >= 0 || errno == EAGAIN) {
        piece.written += std::max<ssize_t>(count, 0);
        if (piece.written == piece.text.size()) backlog_.pop_front();
        return;
    }
    if (error_ == 0) error_ = errno;
    std::erase_if(backlog_, [target](const Piece& other) { return other.target == target; });
    // The programs then find out, as they would have without us.
    for (Stream& stream : streams_) {
        if (stream.target == target) stream.pipe = OpenFile();
    }
}

}  // namespace anyverbs::cli
