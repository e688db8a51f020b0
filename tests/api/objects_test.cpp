// The API's values, devices, owners and memory, on any device.
#include <fcntl.h>

#include <algorithm>
#include <map>

#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

TEST(Values, DescriptorsHaveFixedBytes) {
    const RemoteBuffer buffer{0x0102030405060708, 0x100, 0xaabbccdd};
    EXPECT_EQ(text_of(buffer.serialize()),
              std::string("B\1\0\0\xdd\xcc\xbb\xaa\x08\x07\x06\x05\x04\x03\x02\x01\0\1\0\0\0\0\0\0", 24));
    EXPECT_EQ(RemoteBuffer::parse(buffer.serialize()), buffer);
    const Address address{Transport::dc_target, {1, 2, 3}, 4, 5, 1ULL << 40U, 7, 2048, 9};
    EXPECT_EQ(Address::parse(address.serialize()), address);

    EXPECT_ERROR(EBADMSG, "exactly 24 bytes, and got 40", RemoteBuffer::parse(address.serialize()));
    EXPECT_ERROR(EBADMSG, "did not come from", RemoteBuffer::parse(std::string(24, 'x')));
    auto newer = buffer.serialize();
    newer[1] = std::byte{2};
    EXPECT_ERROR(EBADMSG, "format 2", RemoteBuffer::parse(newer));
}

TEST(Values, SlicesStayInside) {
    const RemoteBuffer buffer{1000, 100, 7};
    EXPECT_EQ(buffer.slice(40), (RemoteBuffer{1040, 60, 7}));
    EXPECT_EQ(buffer.slice(100).length, 0U);
    EXPECT_ERROR(ERANGE, "61 bytes at offset 40", buffer.slice(40, 61));
    EXPECT_ERROR(ERANGE, "offset 101", buffer.slice(101));
    EXPECT_ERROR(ERANGE, "do not fit", buffer.slice(2, UINT64_MAX - 1));
}

TEST(Devices, AreListedAndDescribed) {
    in_a_process([] {
        const Device device = Device::open();
        const std::vector<DeviceInfo> all = devices();
        const auto listed = std::ranges::find(all, device.info().name, &DeviceInfo::name);
        ASSERT_NE(listed, all.end());
        EXPECT_EQ(listed->guid, be64toh(device.attributes().orig_attr.node_guid));
        EXPECT_EQ(listed->software, backend() != Backend::hardware);
        EXPECT_EQ(device.port().state, IBV_PORT_ACTIVE);
        EXPECT_FALSE(device.gids().empty());
        EXPECT_ERROR(ENODEV, device.info().name, Device::open("absent"));
        EXPECT_ERROR(EINVAL, "has no port 9", device.port(9));

        ibv_device_attr raw{};
        ASSERT_EQ(verbs_function<decltype(ibv_query_device)>("ibv_query_device")(device.raw(), &raw), 0);
        EXPECT_EQ(raw.max_qp, device.attributes().orig_attr.max_qp);
        EXPECT_ERROR(EOPNOTSUPP, "no ibv_absent", verbs_function<void()>("ibv_absent"));
    });
}

TEST(Devices, HardwareIsNeitherFakedNorLeftWhileInUse) {
    in_a_process([] {
        use(Backend::automatic);
        Device device = Device::open();
        if (device.info().software) {
            EXPECT_ERROR(ENODEV, "hardware was demanded", use(Backend::hardware));
        } else {
            EXPECT_ERROR(EBUSY, "are open", use(Backend::software));
            device.close();
            use(Backend::software);
        }
        EXPECT_EQ(Device::open().info().name, "any_0");
    });
}

std::size_t open_descriptors() {
    std::size_t count = 0;
    for (int number = 0; number < 256; ++number) count += fcntl(number, F_GETFD) >= 0 ? 1 : 0;
    return count;
}

TEST(Owners, CloseInAnyOrderAndLeaveNothing) {
    in_a_process([] {
        std::mt19937 random(1);
        std::size_t baseline = 0;
        for (int round = 0; round < 20; ++round) {
            Device device = Device::open(chosen_device());
            ProtectionDomain domain(device);
            CompletionChannel channel(device);
            CompletionQueue completions(device, {.channel = &channel});
            SharedReceiveQueue shared(domain);
            QueuePair pair(domain, completions, {.transport = Transport::ud, .shared_receives = &shared});
            AddressHandle handle(domain, pair.address());
            MemoryRegion region = MemoryRegion::allocate(domain, 100);
            std::vector<std::function<void()>> closers{[&] { device.close(); },  [&] { domain.close(); },
                                                       [&] { channel.close(); }, [&] { completions.close(); },
                                                       [&] { shared.close(); },  [&] { pair.close(); },
                                                       [&] { handle.close(); },  [&] { region.close(); }};
            std::ranges::shuffle(closers, random);
            for (const auto& close : closers) {
                close();
                EXPECT_TRUE(!pair || pair.state() == State::ready_to_send);
            }
            if (round == 0) baseline = open_descriptors();
            EXPECT_EQ(open_descriptors(), baseline);
        }
    });
}

TEST(Owners, RefuseUseWhenEmptyAndMixingDevices) {
    in_a_process([] {
        const ProtectionDomain domain(Device::open(chosen_device()));
        CompletionQueue completions(domain.device());
        QueuePair pair(domain, completions);
        const CompletionQueue foreign(Device::open(chosen_device()));
        EXPECT_ERROR(EINVAL, "another opening", QueuePair(domain, foreign));

        pair.close();
        completions.close();
        EXPECT_EQ(pair.post(Work()).error, EBADF);
        EXPECT_EQ(pair.post(Receive()).error, EBADF);
        EXPECT_LT(completions.poll({}), 0);
        EXPECT_ERROR(EBADF, "QueuePair is closed", pair.address());
        EXPECT_ERROR(EBADF, "CompletionQueue is closed", QueuePair(domain, completions));
        EXPECT_ERROR(EBADF, "MemoryRegion is closed", MemoryRegion().slice());
    });
}

TEST(Refusals, NameTheValueAndTheLimit) {
    in_a_process([] {
        const Device device = Device::open(chosen_device());
        const ProtectionDomain domain(device);
        const CompletionQueue completions(device);
        const std::string most = std::to_string(device.attributes().orig_attr.max_qp_wr);
        EXPECT_ERROR(EINVAL, "send_depth is 1000000000, but " + device.info().name + " allows at most " + most,
                     QueuePair(domain, completions, {.send_depth = 1'000'000'000}));
        EXPECT_ERROR(EINVAL, "mtu is 1500", QueuePair(domain, completions, {.mtu = 1500}));
        EXPECT_ERROR(EINVAL, "at least 1", CompletionQueue(device, {.depth = 0}));
        EXPECT_EQ(MemoryRegion::allocate(domain, 0).remote().length, 0U);
        EXPECT_ERROR(ENOMEM, "cannot be mapped", MemoryRegion::allocate(domain, SIZE_MAX));
        EXPECT_ERROR(EFAULT, "not mapped", MemoryRegion(domain, {reinterpret_cast<void*>(4096), 4096}));
        EXPECT_ERROR(EINVAL, "writable", MemoryRegion::read_only(domain, "text", Access::remote_write));
        EXPECT_ERROR(EADDRNOTAVAIL, "index 200", QueuePair(domain, completions, {.path = {.gid_index = 200}}));
        if (!mlx5::is_supported(device)) {
            EXPECT_ERROR(EOPNOTSUPP, "has no DC transport",
                         QueuePair(domain, completions, {.transport = Transport::dc_initiator}));
            EXPECT_ERROR(EOPNOTSUPP, "has no indirect keys", mlx5::IndirectKey(domain, 4));
        }
        EXPECT_ERROR(EOPNOTSUPP, "has no SRD transport", QueuePair(domain, completions, {.transport = Transport::srd}));
    });
}

TEST(Memory, RegionKeepsItsMemoryAlive) {
    in_a_process([] {
        auto memory = std::make_shared<std::vector<int>>(100);
        const std::weak_ptr<void> watch = memory;
        MemoryRegion region(ProtectionDomain(Device::open(chosen_device())), *memory, Access::remote_write, memory);
        memory.reset();
        EXPECT_EQ(region.as<int>().size(), 100U);
        EXPECT_TRUE(has(region.access(), Access::local_write));
        EXPECT_EQ(region.slice(region.as<int>().subspan(10, 5)), region.slice(40, 20));
        EXPECT_FALSE(watch.expired());
        region.close();
        EXPECT_TRUE(watch.expired());
    });
}

TEST(Memory, PoolBuffersNeverOverlapAndOutliveThePool) {
    in_a_process([] {
        MemoryPool pool{ProtectionDomain(Device::open(chosen_device()))};
        std::mt19937 random(2);
        std::map<std::byte*, std::size_t> live;
        for (int step = 0; step < 3000; ++step) {
            if (live.size() > 40 || (!live.empty() && random() % 3 == 0)) {
                const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
                pool.raw()->deallocate(victim->first, victim->second);
                live.erase(victim);
                continue;
            }
            const std::size_t size = 1 + random() % (2U << (random() % 18));
            const std::size_t alignment = 1U << (random() % 13);
            auto* start = static_cast<std::byte*>(pool.raw()->allocate(size, alignment));
            ASSERT_EQ(pool.slice({start, size}).address % std::max<std::size_t>(alignment, 64), 0U);
            const auto after = live.lower_bound(start);
            ASSERT_TRUE(after == live.end() || start + size <= after->first);
            ASSERT_TRUE(after == live.begin() || std::prev(after)->first + std::prev(after)->second <= start);
            live.emplace(start, size);
        }
        for (const auto& [start, size] : live) pool.raw()->deallocate(start, size);

        EXPECT_ERROR(ERANGE, "did not come from the pool", pool.slice("elsewhere"));
        std::pmr::vector<int> values(10, 7, pool.raw());
        pool.close();
        values.resize(100'000, 8);
        EXPECT_EQ(values.front() + values.back(), 15);
    });
}

}  // namespace
}  // namespace anyverbs::test
