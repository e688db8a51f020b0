// Raw packets through the C++ API.
#include "api/helpers.hpp"
#include "ethernet/frames.hpp"

namespace anyverbs::test {
namespace {

using namespace std::chrono_literals;
using namespace ethernet;

constexpr std::size_t slot = 2048;

struct Side {
    explicit Side(QueuePairOptions options = {})
        : pair(domain, completions, (options.transport = Transport::raw_packet, options)) {}

    void send(Frame frame) {
        copy(frame, as_test_bytes(memory.as<std::byte>().first(frame.size())));
        pair.post(Work::send(memory.slice(0, frame.size()))).check();
        completions.next(patience()).check();
    }
    [[nodiscard]] Frame frame_of(const Completion& completion, std::size_t start) const {
        Frame frame(completion.length());
        copy(as_test_bytes(memory.as<std::byte>().subspan(start + completion.offset(), frame.size())), frame);
        return frame;
    }

    Device device = Device::open();
    Mac address = mac(device);
    ProtectionDomain domain{device};
    CompletionQueue completions{device, {.frames = true}};
    MemoryRegion memory = MemoryRegion::allocate(domain, 64 * slot);
    QueuePair pair;
};

TEST(Api, SteersTagsStripsAndCounts) {
    in_a_process([] {
        Side sender;
        Side receiver({.strips_vlan = true});
        const FlowCounter counter(receiver.device);
        const Flow flow(receiver.pair, {.match = {.vlan = {{7, 0xfff}},
                                                  .source_ip = "10.0.0.0/8",
                                                  .protocol = Protocol::udp,
                                                  .destination_port = 2000},
                                        .tag = 42,
                                        .counter = &counter});
        receiver.pair.post(Receive(receiver.memory.slice(0, slot), 5)).check();
        sender.send(Packet{.to = receiver.address, .vlan = 8}.frame());
        sender.send(Packet{.to = receiver.address, .vlan = 7, .source = "11.0.0.1"}.frame());
        sender.send(Packet{.to = receiver.address, .vlan = 0x2007}.frame());
        const Completion done = receiver.completions.next(patience()).check();
        EXPECT_EQ(receiver.frame_of(done, 0), Packet{.to = receiver.address}.frame());
        EXPECT_EQ(std::tuple(done.id(), done.tag(), done.vlan(), done.checksums_ok()),
                  std::tuple(5U, 42U, 0x2007, true));
        EXPECT_EQ(std::pair(counter.read().frames, counter.read().bytes), std::pair(1UL, 82UL));
    });
}

TEST(Api, NamesWhatIsWrongWithARule) {
    in_a_process([] {
        const Side side;
        EXPECT_ERROR(EINVAL, "'10.0.0.0/33'", Flow(side.pair, {.match = {.source_ip = "10.0.0.0/33"}}));
        EXPECT_ERROR(EINVAL, "needs the protocol", Flow(side.pair, {.match = {.source_port = 1}}));
        EXPECT_ERROR(EINVAL, "vxlan_id", Flow(side.pair, {.vxlan_id = 1U << 24}));
        EXPECT_ERROR(ENOMEM, "priority is 16", Flow(side.pair, {.priority = 16}));
        EXPECT_ERROR(EINVAL, "sniffer", Flow(side.pair, {.kind = FlowKind::sniffer, .drops = true}));
    });
}

TEST(Api, ClosesAQueuePairBeforeItsFlow) {
    in_a_process([] {
        Side sender;
        Side first;
        Side second;
        const Flow trap(first.pair, {.match = {.destination_mac = first.address}});
        const Flow rest(second.pair, {.kind = FlowKind::all_default});
        second.pair.post(Receive(second.memory.slice(0, slot))).check();
        first.pair.close();
        sender.send(Packet{.to = second.address}.frame());
        EXPECT_TRUE(second.completions.next(patience()).ok());
    });
}

TEST(Api, SpreadsFlowsOverThreeQueues) {
    in_a_process([] {
        Side sender;
        Side receiver;
        std::vector<WorkQueue> queues;
        for (std::uint64_t id = 0; id != 3; ++id)
            queues.emplace_back(receiver.domain, receiver.completions).post(Receive(receiver.memory, id)).check();
        const RssQueuePair spread(receiver.domain, std::array<const WorkQueue*, 3>{&queues[0], &queues[1], &queues[2]});
        const Flow flow(spread, {.kind = FlowKind::all_default});
        std::array<int, 3> counts{};
        for (std::uint16_t port = 0; port != 300; ++port) {
            sender.send(Packet{.to = receiver.address, .source_port = port}.frame());
            const std::uint64_t id = receiver.completions.next(patience()).check().id();
            ++counts.at(id);
            queues[id].post(Receive(receiver.memory, id)).check();
        }
        for (const int count : counts) EXPECT_GT(count, 70);
    });
}

TEST(Api, PacksManyFramesIntoOneReceive) {
    in_a_process([] {
        Side sender;
        Side receiver;
        CompletionQueue completions(receiver.device, {.frames = true});
        constexpr WorkQueueOptions options{.stride_size = 64, .strides = 512};
        if (!mlx5::is_supported(receiver.device)) {
            EXPECT_ERROR(EOPNOTSUPP, "multi-packet", WorkQueue(receiver.domain, completions, options));
            return;
        }
        constexpr std::size_t size = std::size_t{64} * 512;
        WorkQueue queue(receiver.domain, completions, options);
        for (const std::size_t id : {0, 1}) queue.post(Receive(receiver.memory.slice(id * size, size), id)).check();
        const RssQueuePair spread(receiver.domain, std::array<const WorkQueue*, 1>{&queue});
        const Flow flow(spread, {.kind = FlowKind::all_default});

        // Each takes 17 strides, so 30 fill a receive and leave 2 over.
        for (std::uint8_t i = 0; i != 100; ++i) {
            const Frame frame = Packet{.to = receiver.address, .payload = filler(1000, i)}.frame();
            sender.send(frame);
            Completion done = completions.next(patience()).check();
            if (i != 0 && i % 30 == 0) {
                EXPECT_EQ(std::pair(done.is_last(), done.length()), std::pair(true, 0U));
                queue.post(Receive(receiver.memory.slice(done.id() * size, size), done.id())).check();
                done = completions.next(patience()).check();
            }
            ASSERT_EQ(std::tuple(done.id(), done.offset(), done.is_last()),
                      std::tuple(i / 30U % 2, i % 30U * 17 * 64, false));
            ASSERT_EQ(receiver.frame_of(done, done.id() * size), frame);
        }
    });
}

}  // namespace
}  // namespace anyverbs::test
