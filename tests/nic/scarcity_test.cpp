// Every step of set-up is tried with nothing to spare, then with a little more each time. It must refuse with the right
// errno until it succeeds, and what it made must then work.
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "allocations.hpp"
#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

enum class Scarce : std::uint8_t { descriptors, address_space, heap };

void PrintTo(Scarce what, std::ostream* out) {
    *out << std::array{"Descriptors", "AddressSpace", "Heap"}.at(static_cast<std::size_t>(what));
}

long open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

rlim_t address_space() {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * page_size();
}

class Scarcity : public testing::TestWithParam<Scarce> {
protected:
    void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
        if (GetParam() != Scarce::descriptors) GTEST_SKIP() << "the sanitizers end a process that runs out of memory";
#endif
    }

    // `call` returns 0 or an errno, and must not itself allocate.
    void step(const std::function<int()>& call, Here here = Here()) {
        for (long spare = 0; spare < 1000; ++spare) {
            const int error = attempt(spare, call);
            if (error == 0) return;
            ++refusals;
            // EAGAIN is how a thread is refused its stack.
            const bool fits = GetParam() == Scarce::descriptors ? error == EMFILE : error == ENOMEM || error == EAGAIN;
            if (!fits) give_up("with " + std::to_string(spare) + " to spare, errno is " + std::to_string(error), here);
        }
        give_up("it never succeeds", here);
    }

    template <class Create>
    auto* made(Create create, Here here = Here()) {
        decltype(create()) object = nullptr;
        step([&] { return (object = create()) != nullptr ? 0 : errno; }, here);
        return object;
    }

    void set_up_and_send(Channel& other, ibv_qp_type type);

    int refusals = 0;

private:
    static int attempt(long spare, const std::function<int()>& call) {
        setenv("ANYVERBS_QUIET", "on", 0);  // The refusals come in hundreds.
        int error = 0;
        const std::function<void()> body = [&] { error = call(); };
        if (GetParam() == Scarce::heap) {
            with_allocations(spare, body);
        } else if (GetParam() == Scarce::descriptors) {
            with_limit(RLIMIT_NOFILE, spare, body);
        } else {
            with_limit(RLIMIT_AS, address_space() + spare * spare * 16 * kib, body);
        }
        return error;
    }
};

void Scarcity::set_up_and_send(Channel& other, ibv_qp_type type) {
    const Options options{.type = type, .builders = true, .depth = 4096};
    ibv_device** const list = made([] { return ibv_get_device_list(nullptr); });
    const auto context = own(made([&] { return ibv_open_device(list[0]); }));
    ibv_free_device_list(list);
    const auto pd = own(made([&] { return ibv_alloc_pd(context.get()); }));
    const Mapping ordinary(kib);
    const Mapping shared(kib, Memory::memfd);
    const auto source = own(made([&] { return ibv_reg_mr(pd.get(), ordinary.data(), kib, full_access); }));
    const auto sink = own(made([&] { return ibv_reg_mr(pd.get(), shared.data(), kib, full_access); }));
    const auto window = own(made([&] { return ibv_alloc_mw(pd.get(), IBV_MW_TYPE_2); }));
    ibv_alloc_dm_attr size{.length = kib};
    const auto device_memory = own(made([&] { return ibv_alloc_dm(context.get(), &size); }));
    ibv_xrcd_init_attr unshared{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    const auto xrc_domain = own(made([&] { return ibv_open_xrcd(context.get(), &unshared); }));
    const auto channel = own(made([&] { return ibv_create_comp_channel(context.get()); }));
    const auto cq = own(made([&] { return ibv_create_cq(context.get(), 8192, nullptr, channel.get(), 0); }));
    ibv_srq_init_attr queue{.attr = {.max_wr = options.depth, .max_sge = 1}};
    const auto srq = own(made([&] { return ibv_create_srq(pd.get(), &queue); }));
    ibv_qp_init_attr_ex description = describe_qp(options, pd.get(), cq.get(), cq.get());
    description.srq = srq.get();
    const auto qp = own(made([&] { return ibv_create_qp_ex(context.get(), &description); }));

    const Device device;  // Only for its address.
    const Address peer = other.exchange(Card{device.address(qp->qp_num)}).address;
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        Transition transition = transition_to(state, device, options, peer);
        step([&] { return transition.apply(qp.get()); });
    }
    ibv_ah_attr route = device.route_to(peer);
    const auto ah = own(made([&] { return ibv_create_ah(pd.get(), &route); }));
    const ibv_gid group{.raw = {0xff, 0x12, 1}};
    if (type == IBV_QPT_UD) step([&] { return ibv_attach_mcast(qp.get(), &group, 0xc001); });
    other.barrier();

    must(post_receive(srq.get(), {piece_of(sink.get(), 0, kib)}));
    fill(ordinary.bytes(0, 100), 1);
    other.barrier();
    must(Work(IBV_WR_SEND, {piece_of(source.get(), 0, 100)}).to(ah.get(), peer.qp_number, test_qkey).post(qp.get()));
    next(cq.get(), IBV_WC_SUCCESS);
    next(cq.get(), IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(shared.bytes(type == IBV_QPT_UD ? sizeof(ibv_grh) : 0, 100), 2));
    if (type == IBV_QPT_UD) must(ibv_detach_mcast(qp.get(), &group, 0xc001));
    other.barrier();
}

void answer(Side& side) {
    side.receive(kib, kib);
    side.barrier();
    EXPECT_TRUE(holds(side.bytes(kib + side.received().byte_len - 100, 100), 1));
    fill(side.bytes(0, 100), 2);
    side.run(side.work(IBV_WR_SEND, 100));
}

TEST_P(Scarcity, RefusesEachStepOfVerbsUntilThereIsEnough) {
    for (const char* nic : {"generic", "mlx5"}) {
        for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UD}) {
            in_two_processes(
                [&](Channel& other) {
                    must(setenv("ANYVERBS_NIC", nic, 1));
                    const long before = open_descriptors();
                    set_up_and_send(other, type);
                    EXPECT_GT(refusals, 3);
                    EXPECT_EQ(open_descriptors(), before);
                },
                [&](Channel& other) {
                    must(setenv("ANYVERBS_NIC", nic, 1));
                    connected({.type = type}, answer)(other);
                });
        }
    }
}

int errno_of(int result) { return result == 0 ? 0 : errno; }

TEST_P(Scarcity, RefusesEachStepOfTheConnectionManagerUntilThereIsEnough) {
    in_a_process([&] {
        rdma_event_channel* const events = made(rdma_create_event_channel);
        const auto next_event = [&](rdma_cm_event_type type) {
            rdma_cm_event* event = nullptr;
            must(readable_within(patience(), events->fd) ? rdma_get_cm_event(events, &event) : ETIMEDOUT);
            rdma_cm_id* const id = event->id;
            EXPECT_STREQ(rdma_event_str(event->event), rdma_event_str(type));
            must(rdma_ack_cm_event(event));
            return id;
        };
        const auto give_queue_pair = [&](rdma_cm_id* id) {
            ibv_qp_init_attr description{.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
            step([&] { return errno_of(rdma_create_qp(id, nullptr, &description)); });
        };
        rdma_cm_id* listener = nullptr;
        rdma_cm_id* caller = nullptr;
        sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
        step([&] { return errno_of(rdma_create_id(events, &listener, nullptr, RDMA_PS_TCP)); });
        step([&] { return errno_of(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&loopback))); });
        step([&] { return errno_of(rdma_listen(listener, 1)); });
        step([&] { return errno_of(rdma_create_id(events, &caller, nullptr, RDMA_PS_TCP)); });
        step([&] { return errno_of(rdma_resolve_addr(caller, nullptr, rdma_get_local_addr(listener), 1000)); });
        next_event(RDMA_CM_EVENT_ADDR_RESOLVED);
        step([&] { return errno_of(rdma_resolve_route(caller, 1000)); });
        next_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
        give_queue_pair(caller);
        must(rdma_connect(caller, nullptr));
        rdma_cm_id* const called = next_event(RDMA_CM_EVENT_CONNECT_REQUEST);
        give_queue_pair(called);
        must(rdma_accept(called, nullptr));
        next_event(RDMA_CM_EVENT_ESTABLISHED);
        next_event(RDMA_CM_EVENT_ESTABLISHED);
        EXPECT_GT(refusals, 3);
        for (rdma_cm_id* id : {called, caller, listener}) rdma_destroy_ep(id);
        rdma_destroy_event_channel(events);
    });
}

INSTANTIATE_TEST_SUITE_P(Of, Scarcity, testing::Values(Scarce::descriptors, Scarce::address_space, Scarce::heap),
                         testing::PrintToStringParamName());

// With 0 to spare it cannot accept, with 1 not take the channel, and with 2 not the directory.
TEST(ResponderShortOfDescriptors, ServesOnceItHasSome) {
    for (const int spare : {0, 1, 2}) {
        across_unconnected(
            {.timeout = 15},
            [](Side& side) {
                side.barrier();
                side.connect(side.peer);
                fill(side.bytes(0, 100), 1);
                side.post(side.work(IBV_WR_SEND, 100));
                side.barrier();
                side.sent();
            },
            [&](Side& side) {
                side.connect(side.peer);
                side.receive(100);
                std::this_thread::sleep_for(a_while);  // For the peer's directory to come and be closed.
                int lowest_free = 0;
                while (fcntl(lowest_free, F_GETFD) >= 0) ++lowest_free;
                with_limit(RLIMIT_NOFILE, lowest_free + spare, [&] {
                    side.barrier();
                    side.barrier();
                    std::this_thread::sleep_for(a_while);
                });
                side.received();
                EXPECT_TRUE(holds(side.bytes(0, 100), 1));
            });
    }
}

}  // namespace
}  // namespace anyverbs::test
