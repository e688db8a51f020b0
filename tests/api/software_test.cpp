// Choosing a backend, and what only the software NIC lets us test: its causes, and features that Soft-RoCE lacks.
#include <unistd.h>

#include <cstdlib>

#include "api/helpers.hpp"

namespace anyverbs::test {
namespace {

TEST(SoftwareBackend, IsChosenByVariableOrCall) {
    in_a_process([] {
        setenv("ANYVERBS_BACKEND", "sofware", 1);
        EXPECT_ERROR(EINVAL, "Did you mean 'software'?", devices());
        setenv("ANYVERBS_BACKEND", "Generic", 1);
        EXPECT_EQ(backend(), Backend::generic);
        EXPECT_EQ(Device::open().info().name, "any_0");
        use("SOFTWARE");
        EXPECT_EQ(backend(), Backend::software);
        EXPECT_TRUE(devices().at(0).software);
    });
}

TEST(SoftwareBackend, FabricsKeepProcessesApart) {
    const std::string name = "apart-" + std::to_string(getpid());
    in_two_processes(
        [&](Channel& peer) {
            use(Backend::software);
            join_fabric(name);
            Listener listener = listen("", 0);
            EXPECT_ERROR(EBUSY, "join_fabric", join_fabric("another"));
            peer.tell(listener.local_address().port);
            listener.accept(patience()).send("found", patience());
        },
        [&](Channel& peer) {
            use(Backend::software);
            join_fabric(name + "-not");
            const auto port = peer.hear<std::uint16_t>();
            EXPECT_ERROR(ECONNREFUSED, "nobody listens", connect("localhost", port, patience()));
            join_fabric(name);
            EXPECT_EQ(text_of(connect("localhost", port, patience()).receive(patience())), "found");
        });
}

TEST(SoftwareErrors, CarryTheCauseThatTheNicGives) {
    between(
        {.send_depth = 2},
        [](Party& host) {
            const Work work = Work::write({}, host.remote).signaled(false);
            std::array batch{work, work, work};
            const Posted posted = host.pair.post(batch);
            EXPECT_EQ(posted.count, 2U);
            EXPECT_ERROR(ENOMEM, "signalled", posted.check());
            EXPECT_ERROR(EINVAL, "RTS", host.pair.modify({.qp_state = IBV_QPS_INIT}, IBV_QP_STATE));
            EXPECT_ERROR(EBADF, "descriptor 999 is not open", MemoryRegion::from_dmabuf(host.domain, 999, 0, 4096, 0));
        },
        [](Party&) {}, Backend::software);
}

TEST(SoftwareMemory, OnTheDeviceAndReadOnlyCanBeReadByPeers) {
    between(
        {},
        [](Party& host) {
            for (const char* expected : {"in a device!", "read only"}) {
                const auto remote = host.peer.hear<RemoteBuffer>();
                host.run(Work::read(host.region.slice(0, remote.length), remote)).check();
                EXPECT_EQ(text_of(host.bytes(0, remote.length)), expected);
            }
            host.peer.barrier();
        },
        [](Party& host) {
            DeviceMemory memory(host.device, 64);
            memory.write(8, "in a device!");
            EXPECT_ERROR(ERANGE, "do not fit", memory.write(60, "too long"));
            const auto first = MemoryRegion::on_device(host.domain, memory, Access::remote_read);
            const auto second = MemoryRegion::read_only(host.domain, "read only", Access::remote_read);
            memory.close();
            host.peer.tell(first.remote(8, 12));
            host.peer.tell(second.remote());
            host.peer.barrier();
        },
        Backend::software);
}

TEST(SoftwareDomains, ParentSuppliesQueueMemory) {
    struct Counting : QueueAllocator {
        void* allocate(std::size_t size, std::size_t alignment, std::uint64_t /*type*/) noexcept override {
            ++live;
            const std::size_t whole = (size + alignment - 1) / alignment * alignment;
            return std::memset(std::aligned_alloc(alignment, whole), 0, whole);
        }
        void deallocate(void* memory, std::uint64_t /*type*/) noexcept override {
            --live;
            std::free(memory);
        }
        int live = 0;
    };
    in_a_process([] {
        use(Backend::software);
        const auto allocator = std::make_shared<Counting>();
        const Device device = Device::open();
        const ThreadDomain thread(device);
        const auto domain = ProtectionDomain::parent(ProtectionDomain(device), &thread, allocator);
        CompletionQueue completions(device, {.parent_domain = &domain});
        const int for_completions = allocator->live;
        EXPECT_GT(for_completions, 0);
        QueuePair pair(domain, completions);
        EXPECT_GT(allocator->live, for_completions);
        completions.close();
        pair.close();
        EXPECT_EQ(allocator->live, 0);
    });
}

TEST(SoftwareXrc, SendChoosesItsSharedQueue) {
    between(
        {},
        [](Party& host) {
            QueuePair pair(host.domain, host.completions, {.transport = Transport::xrc_initiator});
            pair.connect(host.peer.exchange(pair.address()));
            pair.post(Work().immediate(3).to_shared_queue(host.peer.hear<std::uint32_t>())).check();
            host.next().check();
            host.peer.barrier();
        },
        [](Party& host) {
            const XrcDomain domain(host.device);
            SharedReceiveQueue shared(host.domain, {.xrc_domain = &domain, .completions = &host.completions});
            shared.post(Receive()).check();
            QueuePair target(domain);
            target.connect(host.peer.exchange(target.address()));
            host.peer.tell(shared.number());
            EXPECT_EQ(host.next().check().immediate(), 3U);
            host.peer.barrier();
        },
        Backend::software);
}

}  // namespace
}  // namespace anyverbs::test
