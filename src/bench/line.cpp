#include "bench/line.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

namespace anyverbs::bench {
namespace {

// The last byte of a frame.
constexpr char ordinary = 'm';
constexpr char failure = 'f';

constexpr std::size_t max_message = 1000;

class SocketLine : public Line {
public:
    explicit SocketLine(int socket) : socket_(socket) {}
    SocketLine(const SocketLine&) = delete;
    SocketLine& operator=(const SocketLine&) = delete;
    ~SocketLine() override { close(socket_); }

private:
    void put(Bytes frame) override {
        // That the other side has gone is left for take() to find, after its last words.
        if (send(socket_, frame.data(), frame.size(), MSG_NOSIGNAL) < 0 && errno != EPIPE && errno != ECONNRESET) {
            throw std::system_error(errno, std::generic_category(), "send");
        }
    }

    std::optional<Message> take(bool wait) override {
        Message frame(max_message + 1);
        const ssize_t size = recv(socket_, frame.data(), frame.size(), wait ? 0 : MSG_DONTWAIT);
        if (size == 0) throw std::runtime_error("the other process has ended");
        if (size < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNRESET)) return std::nullopt;
        if (size < 0) throw std::system_error(errno, std::generic_category(), "recv");
        frame.resize(static_cast<std::size_t>(size));
        return frame;
    }

    int socket_;
};

class ConnectionLine : public Line {
public:
    explicit ConnectionLine(Connection connection) : connection_(std::move(connection)) {}

private:
    // A host that is lost sends no word of it. No run of messages lasts this long.
    static constexpr std::chrono::minutes patience{2};

    void put(Bytes frame) override { connection_.send(frame, patience); }
    std::optional<Message> take(bool wait) override {
        return wait ? connection_.receive(patience) : connection_.try_receive();
    }

    Connection connection_;
};

[[noreturn]] void refuse_stranger() { throw std::runtime_error("the other side is not `anyverbs bench`"); }

}  // namespace

void Line::tell(Bytes message) { put(ordinary, message); }

Line::Message Line::hear() {
    while (heard_.empty()) collect(true);
    Message message = std::move(heard_.front());
    heard_.pop_front();
    return message;
}

void Line::meet() {
    tell({});
    hear();
}

void Line::check() {
    while (collect(false)) {
    }
}

void Line::tell_failure(std::string_view reason) noexcept {
    try {
        put(failure, reason.substr(0, max_message));
    } catch (const std::exception&) {
        // Nobody is left to tell.
    }
}

void Line::put(char kind, Bytes message) {
    Message frame(message.begin(), message.end());
    frame.push_back(static_cast<std::byte>(kind));
    put(frame);
}

bool Line::collect(bool wait) {
    std::optional<Message> frame = take(wait);
    if (!frame) return false;
    const char kind = frame->empty() ? '\0' : static_cast<char>(frame->back());
    if (kind != ordinary && kind != failure) refuse_stranger();
    frame->pop_back();
    if (kind == failure) {
        throw std::runtime_error("the other side failed: " +
                                 std::string(reinterpret_cast<const char*>(frame->data()), frame->size()));
    }
    heard_.push_back(std::move(*frame));
    return true;
}

void Line::hear_into(MutableBytes value) {
    const Message message = hear();
    if (message.size() != value.size()) refuse_stranger();
    std::ranges::copy(message, value.begin());
}

std::unique_ptr<Line> line_over(int socket) { return std::make_unique<SocketLine>(socket); }
std::unique_ptr<Line> line_over(Connection connection) {
    return std::make_unique<ConnectionLine>(std::move(connection));
}

}  // namespace anyverbs::bench
