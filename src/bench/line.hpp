// How the two sides talk between measurements.
#pragma once

#include <anyverbs/connection.hpp>
#include <deque>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace anyverbs::bench {

// Carries short messages in order. Where the other side has failed or gone, its calls throw with the reason.
class Line {
public:
    using Message = std::vector<std::byte>;

    virtual ~Line() = default;

    void tell(Bytes message);
    Message hear();
    template <class Value>
    void tell_value(const Value& value) {
        tell({&value, sizeof value});
    }
    template <class Value>
    Value hear_value() {
        Value value;
        hear_into({&value, sizeof value});
        return value;
    }
    // Returns when the other side has called it too.
    void meet();

    // Does not wait, and keeps what has come for hear().
    void check();
    void tell_failure(std::string_view reason) noexcept;

private:
    virtual void put(Bytes frame) = 0;
    virtual std::optional<Message> take(bool wait) = 0;

    void put(char kind, Bytes message);
    bool collect(bool wait);
    void hear_into(MutableBytes value);

    std::deque<Message> heard_;
};

// It owns one end of a SOCK_SEQPACKET pair.
std::unique_ptr<Line> line_over(int socket);
std::unique_ptr<Line> line_over(Connection connection);

}  // namespace anyverbs::bench
