// One side of a test of anyverbs::Endpoint, on the first device.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "anyverbs/endpoint.hpp"
#include "support/memory.hpp"
#include "support/processes.hpp"

namespace anyverbs::test {
// It keeps these names apart from those of tests/support.
inline namespace endpoints {

using Kind = OperationKind;
inline constexpr Access shared = Access::remote_read | Access::remote_write;

struct Side {
    explicit Side(const EndpointOptions& options = {}, EndpointType type = EndpointType::reliable)
        : table(domain, type), endpoint(table, options) {}

    Peer meet(Channel& channel) {
        const Peer peer = table.insert(EndpointAddress::parse(channel.exchange(endpoint.address().serialize())));
        remote = channel.exchange(region.remote());
        return peer;
    }
    EndpointEvent next() { return endpoint.next(patience()); }
    // Returns the context of a new operation.
    OperationContext* fresh() { return &contexts.emplace_back(); }
    Bytes bytes(std::size_t offset, std::size_t size) { return region.as<std::uint8_t>().subspan(offset, size); }
    void expect(std::size_t count = 1, std::size_t size = 64) {
        for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(endpoint.receive(region.slice(i * size, size), fresh()));
    }
    EndpointEvent send(Peer peer, const Slice& from) {
        EXPECT_TRUE(endpoint.send(peer, from, {.context = fresh()}));
        return next();
    }
    [[nodiscard]] bool is_dc() const { return endpoint.limits().transport == Transport::dc_target; }

    ProtectionDomain domain{Device::open(chosen_device())};
    MemoryRegion region = MemoryRegion::allocate(domain, 1 << 20, shared);
    AddressTable table;
    std::deque<OperationContext> contexts;
    Endpoint endpoint;
    RemoteBuffer remote;
};

using Role = std::function<void(Side&, Peer, Channel&)>;

inline Part playing(const Role& role, const EndpointOptions& options = {}, EndpointType type = EndpointType::reliable) {
    return [=](Channel& channel) {
        Side side(options, type);
        role(side, side.meet(channel), channel);
        channel.barrier();
    };
}

inline void between(const Role& first, const Role& second, const EndpointOptions& options = {},
                    EndpointType type = EndpointType::reliable) {
    in_two_processes(playing(first, options, type), playing(second, options, type));
}

// The text of the error, if it has that code.
inline std::string refusal(int code, const std::function<void()>& call) {
    try {
        call();
    } catch (const Error& error) {
        EXPECT_EQ(error.code().value(), code) << error.what();
        return error.what();
    }
    ADD_FAILURE() << "it was not refused with " << code;
    return "";
}

#define EXPECT_REFUSED(code, call, words) \
    EXPECT_NE(refusal(code, [&] { static_cast<void>(call); }).find(words), std::string::npos)

}  // namespace endpoints
}  // namespace anyverbs::test
