// Completion counters.
#include <sys/mman.h>

#include <array>

#include "efa/rings.hpp"

namespace anyverbs::test {
namespace {

enum Counted : std::uint32_t { sends = 1, receives = 2, reads = 4, remote_reads = 8, writes = 16, remote_writes = 32 };

template <class... Arguments>
int verb(const char* name, Arguments... arguments) {
    return newer::call(name, "IBVERBS_1.18", arguments...);
}

class Counter {
public:
    explicit Counter(const Device& device)
        : handle_(newer::call<void*>("ibv_create_comp_cntr", "IBVERBS_1.18", device.context.get(), plain.data())) {
        must(handle_ != nullptr ? 0 : -1);
    }
    // With its two counts in those words.
    Counter(const Device& device, Bytes words) {
        const auto start = reinterpret_cast<std::uint64_t>(words.data());
        const std::array<std::uint64_t, 10> places{0, 3, start, 0, 0, 0, start + 8};
        handle_ = newer::call<void*>("efadv_create_comp_cntr", "EFA_1.7", device.context.get(), plain.data(),
                                     places.data(), std::uint32_t{sizeof places});
        must(handle_ != nullptr ? 0 : -1);
    }
    Counter(const Counter&) = delete;
    Counter& operator=(const Counter&) = delete;
    ~Counter() { EXPECT_EQ(verb("ibv_destroy_comp_cntr", handle_), 0); }

    [[nodiscard]] int attach(const Station& station, std::uint32_t operations) const {
        const std::array<std::uint32_t, 2> attributes{0, operations};
        return verb("ibv_qp_attach_comp_cntr", station.qp.get(), handle_, attributes.data());
    }
    [[nodiscard]] std::uint64_t read(const char* call = "ibv_read_comp_cntr") const {
        std::uint64_t value = 0;
        must(verb(call, handle_, &value));
        return value;
    }
    void await(std::uint64_t value, Here here = Here()) const {
        wait_until([&] { return read() == value; }, here);
    }
    [[nodiscard]] void* get() const { return handle_; }

private:
    static constexpr std::array<std::uint32_t, 3> plain{};
    void* handle_ = nullptr;
};

TEST(CompletionCounters, CountEachOperationOnBothSides) {
    const auto part = [](bool leads) {
        return [leads](Channel& other) {
            const Device device;
            const Counter pushed(device);
            const Counter fetched(device);
            const Counter messages(device);
            Station station(device, {.memory = Memory::memfd}, IBV_QPS_RESET);
            must(pushed.attach(station, leads ? writes : remote_writes));
            must(fetched.attach(station, leads ? reads : remote_reads));
            must(messages.attach(station, sends | receives));
            station.bring_up();
            station.learn(other.exchange(station.card()));
            for (int count = 0; count != 30; ++count) station.receive();
            other.barrier();
            for (int round = 0; leads && round != 10; ++round) {
                for (const ibv_wr_opcode opcode :
                     {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_SEND})
                    station.run(station.work(opcode));
                station.run(station.work(IBV_WR_RDMA_WRITE, 32 * kib));
            }
            pushed.await(30);
            fetched.await(10);
            messages.await(10);
            other.barrier();
        };
    };
    in_two_processes(part(true), part(false));
}

TEST(CompletionCounters, LieInTheProgramsMemoryAndCountEntriesThatWantNoCompletion) {
    in_a_process([] {
        const Device device;
        const Mapping words(page_size());
        const Counter counter(device, words.bytes());
        Station station(device, {}, IBV_QPS_RESET);
        must(counter.attach(station, writes));
        station.bring_up();
        station.learn(station.card());
        DirectPath rings(station);
        const auto write_to = [&](Remote place) {
            return rings.entry(RingOperation::write)
                .remote(place, 8)
                .buffer(station.memory.piece(0, 8))
                .set(3, 1, 0x0c);
        };
        rings.write(write_to(station.peer.memory + 8));
        rings.ring();
        wait_until([&] { return load_word(words.bytes()) == 1; });
        EXPECT_FALSE(rings.sent.ready());
        EXPECT_EQ(rings.run(write_to({0, 0})).status(), static_cast<unsigned>(Fault::bad_remote_memory));
        wait_until([&] { return load_word(words.bytes(8)) == 1; });

        must(verb("ibv_set_comp_cntr", counter.get(), std::uint64_t{40}));
        must(verb("ibv_inc_comp_cntr", counter.get(), std::uint64_t{2}));
        must(verb("ibv_inc_err_comp_cntr", counter.get(), std::uint64_t{5}));
        EXPECT_EQ(load_word(words.bytes()), 42);
        EXPECT_EQ(counter.read("ibv_read_err_comp_cntr"), 6);

        ASSERT_EQ(mprotect(words.data(), words.size(), PROT_READ), 0);
        must(verb("ibv_inc_comp_cntr", counter.get(), std::uint64_t{1}));
        EXPECT_EQ(load_word(words.bytes()), 43);
    });
}

TEST(CompletionCounters, AreAttachedEarlyOnceAndForGood) {
    in_a_process([] {
        const Device device;
        const Counter one(device);
        const Counter other(device);
        const Station station(device, {}, IBV_QPS_INIT);
        EXPECT_EQ(one.attach(station, 64), EOPNOTSUPP);
        must(one.attach(station, sends));
        EXPECT_EQ(other.attach(station, sends | reads), EBUSY);
        EXPECT_EQ(verb("ibv_destroy_comp_cntr", one.get()), EBUSY);
        EXPECT_EQ(one.attach(Station(device), reads), EINVAL);
    });
}

}  // namespace
}  // namespace anyverbs::test
