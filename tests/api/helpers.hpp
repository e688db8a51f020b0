// What the API's tests share. Each part of a test runs in a child, so that the parent never opens a device.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "anyverbs/anyverbs.hpp"
#include "support/memory.hpp"
#include "support/processes.hpp"

namespace anyverbs::test {

inline constexpr Access everything = Access::remote_read | Access::remote_write | Access::remote_atomic;

// Whether `action` throws an Error with this errno, whose text holds `words`.
inline testing::AssertionResult fails(int number, std::string_view words, const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        const bool fits = error.code().value() == number && std::strstr(error.what(), std::string(words).c_str());
        return testing::AssertionResult(fits) << error.what();
    }
    return testing::AssertionFailure() << "nothing was thrown";
}

#define EXPECT_ERROR(number, words, ...) EXPECT_TRUE(fails(number, words, [&] { static_cast<void>(__VA_ARGS__); }))

inline Bytes as_test_bytes(anyverbs::Bytes bytes) {
    return {reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(bytes.data())), bytes.size()};
}
inline void fill(std::span<std::byte> bytes, unsigned seed) { fill(as_test_bytes(bytes), seed); }
inline testing::AssertionResult holds(std::span<std::byte> bytes, unsigned seed) {
    return holds(as_test_bytes(bytes), seed);
}

inline std::string text_of(anyverbs::Bytes bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::vector<std::byte> pattern(std::size_t size, unsigned seed) {
    std::vector<std::byte> bytes(size);
    fill(bytes, seed);
    return bytes;
}

// One side of a test that sets its queue pair up by hand.
struct Party {
    explicit Party(Channel& to_peer, const QueuePairOptions& options = {})
        : peer(to_peer), pair(domain, completions, options), remote(peer.exchange(region.remote())) {
        other = Address::parse(peer.exchange(pair.address().serialize()));
        if (options.transport == Transport::rc || options.transport == Transport::uc) pair.connect(other);
        peer.barrier();
    }

    Completion next() { return completions.next(patience()); }
    Completion run(const Work& work) {
        pair.post(work).check();
        return next();
    }
    [[nodiscard]] std::span<std::byte> bytes(std::size_t offset, std::size_t length) const {
        return region.as().subspan(offset, length);
    }

    Channel& peer;
    Device device = Device::open(chosen_device());
    ProtectionDomain domain{device};
    CompletionQueue completions{device};
    MemoryRegion region = MemoryRegion::allocate(domain, 1U << 16U, rights(device));
    QueuePair pair;
    RemoteBuffer remote;
    Address other;

private:
    static Access rights(const Device& opened) {
        const bool has_atomics = opened.attributes().orig_attr.atomic_cap != IBV_ATOMIC_NONE;
        return has_atomics ? everything : Access::remote_read | Access::remote_write;
    }
};

// Both sides meet once more at the end.
inline void between(const QueuePairOptions& options, const std::function<void(Party&)>& first,
                    const std::function<void(Party&)>& second, std::optional<Backend> demanded = {}) {
    const auto part = [&](const std::function<void(Party&)>& play) {
        return [&](Channel& peer) {
            if (demanded) use(*demanded);
            Party host(peer, options);
            play(host);
            peer.barrier();
        };
    };
    in_two_processes(part(first), part(second));
}

}  // namespace anyverbs::test
