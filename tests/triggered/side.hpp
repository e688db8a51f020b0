// One side of a test of triggered queues. TEST_STREAM chooses its stream: host, stand-in or gpu.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "anyverbs/backend.hpp"
#include "anyverbs/triggered.hpp"
#include "support/memory.hpp"
#include "support/processes.hpp"

namespace anyverbs::test {

using triggered::Condition;
using triggered::List;
using triggered::Placement;
using triggered::Stream;

inline bool stream_is(std::string_view kind) {
    const char* chosen = std::getenv("TEST_STREAM");
    return kind == (chosen != nullptr ? chosen : "host");
}

inline Stream make_stream() { return stream_is("host") ? Stream::host() : Stream::cuda(); }

// Hardware if there is some.
inline Device open_kind(const std::string& kind, Backend profile) {
    if (const char* chosen = std::getenv("TEST_DEVICE_KIND"); chosen != nullptr && chosen == kind)
        return Device::open(chosen_device());
    const std::string name = kind + "_0";
    if (const auto found = devices(); std::ranges::none_of(found, [&](auto& one) { return one.name == name; }))
        use(profile);
    return Device::open(name);
}
inline Device open_mlx5() { return open_kind("mlx5", Backend::mlx5); }
inline Device open_efa() { return open_kind("efa", Backend::efa); }

// Whether `action` throws an Error with this errno, whose text holds `words`.
inline testing::AssertionResult is_refused(int number, std::string_view words, const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        const bool fits = error.code().value() == number && std::string_view(error.what()).find(words) != words.npos;
        return testing::AssertionResult(fits) << error.what();
    }
    return testing::AssertionFailure() << "nothing was thrown";
}

#define EXPECT_REFUSED(number, words, ...) \
    EXPECT_TRUE(is_refused(number, words, [&] { static_cast<void>(__VA_ARGS__); }))

struct Side {
    static constexpr Access rights =
        Access::remote_read | Access::remote_write | Access::remote_atomic | Access::bind_windows;
    static constexpr Access efa_rights = Access::remote_read | Access::remote_write;

    struct Offer {
        Address address;
        RemoteBuffer buffer;
        std::uint32_t shared_queue;
    };

    // With no channel it is its own peer.
    Side(Channel* to_peer, const QueuePairOptions& options, Placement placement = Placement::host)
        : peer(to_peer),
          domain(options.transport == Transport::srd ? open_efa() : open_mlx5()),
          region(memory.region(domain, options.transport == Transport::srd ? efa_rights : rights)) {
        const bool is_xrc_target = options.transport == Transport::xrc_target;
        pair = is_xrc_target ? triggered::QueuePair(domain, XrcDomain(domain.device()), options)
                             : triggered::QueuePair(domain, options, placement);
        const Offer own{pair.address(), region.remote(), is_xrc_target ? pair.shared_queue() : 0};
        other = peer != nullptr ? peer->exchange(own) : own;
        if (options.transport == Transport::ud || options.transport == Transport::dc_initiator ||
            options.transport == Transport::srd) {
            route = AddressHandle(domain, other.address);
        } else if (options.transport != Transport::dc_target) {
            pair.connect(other.address);
        }
        meet();
    }

    void meet(Here here = Here()) const {
        if (peer != nullptr) peer->barrier(here);
    }
    [[nodiscard]] Bytes bytes(std::size_t offset, std::size_t length) const {
        return {reinterpret_cast<std::uint8_t*>(memory.bytes().data()) + offset, length};
    }
    // What comes before the payload in a receive.
    [[nodiscard]] std::size_t header() const { return pair.options().transport == Transport::ud ? 40 : 0; }
    [[nodiscard]] Work addressed(Work work) const {
        return route ? work.to(route) : work.to_shared_queue(other.shared_queue);
    }
    void finish(List& list) {
        stream.submit(list);
        stream.synchronize(patience());
    }
    Completion run(const Work& work) {
        finish(List().send(pair, addressed(work)).wait(pair.sends()));
        return pair.sends().next(no_wait);
    }
    Completion arrival() {
        finish(List().wait(pair.receives()));
        return pair.receives().next(no_wait);
    }

    Channel* peer;
    ProtectionDomain domain;
    triggered::Memory memory{64 * kib};
    triggered::Memory flags{4 * kib};
    MemoryRegion region;
    triggered::QueuePair pair;
    Offer other{};
    AddressHandle route;
    Stream stream = make_stream();
};

using Play = std::function<void(Side&)>;

// For XRC and DC, the first is the initiator and the second the target.
inline void between(const QueuePairOptions& options, const Play& first, const Play& second) {
    const auto part = [](QueuePairOptions own, const Play& play) {
        return [own, &play](Channel& peer) {
            Side side(&peer, own);
            play(side);
            side.meet();
        };
    };
    QueuePairOptions theirs = options;
    if (options.transport == Transport::xrc_initiator) theirs.transport = Transport::xrc_target;
    if (options.transport == Transport::dc_initiator) theirs.transport = Transport::dc_target;
    in_two_processes(part(options, first), part(theirs, second));
}

inline void alone(const QueuePairOptions& options, const Play& play) {
    in_a_process([&] {
        Side side(nullptr, options);
        play(side);
    });
}

// For a peer that only lends its memory.
inline void idle(Side& /*side*/) {}

}  // namespace anyverbs::test
