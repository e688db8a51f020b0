// What one operation costs in a process that already has many of something.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <rdma/rdma_cma.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>
#include <ctime>
#include <map>

#include "verbs_scale.hpp"

namespace anyverbs::bench {
namespace {

template <typename Work>
double processor_ns_each(std::size_t count, const Work& work) {
    const std::clock_t before = std::clock();
    work();
    return 1e9 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / static_cast<double>(count);
}

Owned<ibv_mr> enrol(const Device& device, void* page) {
    return own(ibv_reg_mr(device.pd.get(), page, 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE), "ibv_reg_mr");
}

double registration_ns(const Device& device, void* page) {
    constexpr std::size_t times = 1000;
    return processor_ns_each(times, [&] {
        for (std::size_t i = 0; i < times; ++i) enrol(device, page);
    });
}

// As on kernels before 6.11, which cannot be asked about one mapping.
void deny_ioctl() {
    std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOTTY),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog filter{rules.size(), rules.data()};
    require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
            "seccomp");
}

double with_mappings(std::size_t count) {
    deny_ioctl();
    const Device device;
    const Pages<char> page(4096, MAP_PRIVATE);
    const Pages<std::array<char, 4096>> others(count, MAP_PRIVATE);
    for (std::size_t i = 0; i < count; i += 2) require(mprotect(&others[i], 4096, PROT_READ) == 0, "mprotect");
    return registration_ns(device, page.data());
}

double with_descriptors(std::size_t count) {
    const rlimit enough{count + 100, count + 100};
    require(setrlimit(RLIMIT_NOFILE, &enough) == 0, "setrlimit");
    const Device device;
    for (std::size_t i = 0; i < count; ++i) require(dup(STDERR_FILENO) >= 0, "dup");
    const SharedFile page;
    return registration_ns(device, page.data());
}

// Queue pairs on one completion queue, or on one each.
struct Crowd {
    Crowd(std::size_t count, bool share) {
        for (std::size_t i = 0; i < count; ++i) {
            if (i == 0 || !share)
                cqs.push_back(own(
                    ibv_create_cq(device.context.get(), static_cast<int>(share ? 2 * count : 2), nullptr, nullptr, 0),
                    "ibv_create_cq"));
            qps.push_back(own(create_queue_pair(device, cqs.back().get(), 1, 1), "ibv_create_qp"));
        }
    }
    // Each is connected to itself, or to a number that nobody has.
    void connect_all(bool answered) const {
        for (const auto& qp : qps) {
            Address address = device.address_of(qp.get());
            if (!answered) address.qp_number = 0xfffffe;
            connect(qp.get(), address, device.link);
        }
    }

    Device device;
    Pages<char> page{4096, MAP_PRIVATE};
    Owned<ibv_mr> mr = enrol(device, page.data());
    std::vector<Owned<ibv_cq>> cqs;
    std::vector<Owned<ibv_qp>> qps;
};

double with_timers(std::size_t count) {
    const Crowd crowd(count, true);
    crowd.connect_all(false);
    return processor_ns_each(count, [&] {
        for (const auto& qp : crowd.qps) post_one(qp.get(), IBV_WR_SEND, *crowd.mr);
    });
}

double with_waiting(std::size_t count) {
    const Crowd crowd(count, true);
    crowd.connect_all(true);
    for (const auto& qp : crowd.qps) post_one_receive(qp.get(), *crowd.mr);
    return processor_ns_each(count, [&] {
        for (const auto& qp : crowd.qps) post_one(qp.get(), IBV_WR_SEND, *crowd.mr);
        await_completions(crowd.cqs.front().get(), 2 * count);
    });
}

double with_checked_connections(std::size_t count) {
    constexpr std::size_t times = 200;
    Crowd crowd(count + times, false);
    crowd.connect_all(true);
    for (const auto& qp : crowd.qps) {
        post_one(qp.get(), IBV_WR_RDMA_WRITE, *crowd.mr, *crowd.mr);
        await_completions(qp->send_cq, 1);
    }
    return processor_ns_each(times, [&] {
        for (std::size_t i = 0; i < times; ++i) {
            enrol(crowd.device, crowd.page.data());
            crowd.qps.pop_back();
        }
    });
}

// The listener never looks at its requests. The ids end with the process.
double with_connection_requests(std::size_t count) {
    const auto make_id = [](rdma_event_channel* channel) {
        rdma_cm_id* id = nullptr;
        require(channel != nullptr && rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) == 0, "rdma_create_id");
        return id;
    };
    rdma_cm_id* listener = make_id(rdma_create_event_channel());
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    require(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&address)) == 0 &&
                rdma_listen(listener, static_cast<int>(count)) == 0,
            "rdma_listen");
    rdma_event_channel* channel = rdma_create_event_channel();
    const auto await_event = [channel] {
        rdma_cm_event* event = nullptr;
        require(rdma_get_cm_event(channel, &event) == 0 && event->status == 0 && rdma_ack_cm_event(event) == 0,
                "rdma_get_cm_event");
    };
    std::vector<rdma_cm_id*> ids(count);
    for (rdma_cm_id*& id : ids) {
        id = make_id(channel);
        require(rdma_resolve_addr(id, nullptr, rdma_get_local_addr(listener), 1000) == 0, "rdma_resolve_addr");
        await_event();
        require(rdma_resolve_route(id, 1000) == 0, "rdma_resolve_route");
        await_event();
    }
    return processor_ns_each(count, [&] {
        rdma_conn_param parameters{};
        parameters.qp_num = 2;
        for (rdma_cm_id* id : ids) require(rdma_connect(id, &parameters) == 0, "rdma_connect");
    });
}

}  // namespace

void measure_growth(std::string_view kind, std::size_t count) {
    const std::map<std::string_view, double (*)(std::size_t)> kinds{
        {"mappings", with_mappings}, {"descriptors", with_descriptors},     {"timers", with_timers},
        {"waiting", with_waiting},   {"connect", with_connection_requests}, {"check", with_checked_connections}};
    if (!kinds.contains(kind)) throw std::invalid_argument("'" + std::string(kind) + "' is no kind of growth");
    report("ns", kinds.at(kind)(count));
}

}  // namespace anyverbs::bench
