// Reads a netlink request, and builds what the kernel would reply.
#pragma once

#include <linux/netlink.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

namespace anyverbs::abi::paths::netlink {

using Bytes = std::span<const char>;

constexpr std::size_t padded(std::size_t bytes) { return (bytes + 3) & ~std::size_t{3}; }

// What is missing is zero.
template <class Value>
Value value_in(Bytes bytes) {
    Value value{};
    std::copy_n(bytes.data(), std::min(bytes.size(), sizeof value), reinterpret_cast<char*>(&value));
    return value;
}

inline Bytes after(Bytes bytes, std::size_t count) { return bytes.subspan(std::min(padded(count), bytes.size())); }

inline std::optional<Bytes> find_attribute(Bytes attributes, std::uint16_t type) {
    for (;;) {
        const auto head = value_in<nlattr>(attributes);
        if (head.nla_len < sizeof head || head.nla_len > attributes.size()) return std::nullopt;
        if (head.nla_type == type) return attributes.first(head.nla_len).subspan(sizeof head);
        attributes = after(attributes, head.nla_len);
    }
}

struct Request {
    nlmsghdr header;
    Bytes body;

    [[nodiscard]] bool is_dump() const { return (header.nlmsg_flags & NLM_F_DUMP) != 0; }
};

// One datagram, which is small enough for every library's buffer.
class Reply {
public:
    Reply(const Request& request, std::uint32_t port) : sequence_(request.header.nlmsg_seq), port_(port) {}

    void begin(std::uint16_t type, bool is_one_of_many, std::uint16_t flags = 0) {
        message_ = size_;
        if (is_one_of_many) flags |= NLM_F_MULTI;
        append(nlmsghdr{.nlmsg_type = type, .nlmsg_flags = flags, .nlmsg_seq = sequence_, .nlmsg_pid = port_});
    }

    template <class Value>
    void append(const Value& value) {
        append_bytes(&value, sizeof value);
    }

    template <class Value>
    void put(std::uint16_t type, const Value& value) {
        put_bytes(type, &value, sizeof value);
    }

    void put_text(std::uint16_t type, const char* text) { put_bytes(type, text, std::strlen(text) + 1); }

    void put_bytes(std::uint16_t type, const void* bytes, std::size_t count) {
        append(nlattr{.nla_len = static_cast<std::uint16_t>(sizeof(nlattr) + count), .nla_type = type});
        append_bytes(bytes, count);
    }

    [[nodiscard]] bool has_overflowed() const { return has_overflowed_; }
    [[nodiscard]] Bytes bytes() const { return {bytes_.data(), size_}; }

private:
    void append_bytes(const void* bytes, std::size_t count) {
        has_overflowed_ = has_overflowed_ || padded(count) > bytes_.size() - size_;
        if (has_overflowed_) return;
        std::memcpy(bytes_.data() + size_, bytes, count);
        size_ += padded(count);
        const auto length = static_cast<std::uint32_t>(size_ - message_);
        std::memcpy(bytes_.data() + message_ + offsetof(nlmsghdr, nlmsg_len), &length, sizeof length);
    }

    std::uint32_t sequence_;
    std::uint32_t port_;
    std::array<char, 3072> bytes_{};
    std::size_t size_ = 0;
    std::size_t message_ = 0;  // Where the last one begins.
    bool has_overflowed_ = false;
};

// Each adds its messages, but not the one that ends a dump. It returns 0, or an errno if it has added none.
int answer_about_devices(const Request& request, Reply& reply);  // NETLINK_RDMA.
int answer_about_links(const Request& request, Reply& reply);    // NETLINK_ROUTE, on a simulated host.

}  // namespace anyverbs::abi::paths::netlink
