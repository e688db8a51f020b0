// The speed of mlx5 direct verbs: DC among many targets, and doorbells rung by plain stores.
#include <infiniband/mlx5dv.h>

#include <array>
#include <atomic>
#include <cstring>
#include <ctime>
#include <deque>
#include <thread>

#include "verbs_scale.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::uint64_t dc_key = 1;
constexpr std::uint32_t depth = 256;
constexpr std::size_t max_targets = 10'000;
constexpr int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

struct Cores {
    std::size_t ours;
    std::size_t other;
};

// A device with a CQ and a few registered words. Every peer is on the same port.
struct Port : Device {
    Port() {
        ibv_port_attr port{};
        check(ibv_query_port(context.get(), 1, &port), "ibv_query_port");
        settings.ah_attr.dlid = port.lid;
        settings.ah_attr.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET ? 1 : 0;
        check(ibv_query_gid(context.get(), 1, 0, &settings.ah_attr.grh.dgid), "ibv_query_gid");
    }

    // Takes a queue pair up from RESET, one state for each mask.
    void raise(ibv_qp* qp, std::initializer_list<int> masks) {
        settings.dest_qp_num = qp->qp_num;
        for (const int mask : masks) {
            settings.qp_state = static_cast<ibv_qp_state>(qp->state + 1);
            check(ibv_modify_qp(qp, &settings, IBV_QP_STATE | mask), "ibv_modify_qp");
        }
    }

    [[nodiscard]] Owned<ibv_qp> create(ibv_qp_init_attr_ex common, mlx5dv_qp_init_attr direct) const {
        common.send_cq = common.recv_cq = cq.get();
        common.comp_mask |= IBV_QP_INIT_ATTR_PD;
        common.pd = pd.get();
        return own(mlx5dv_create_qp(context.get(), &common, &direct), "mlx5dv_create_qp");
    }

    [[nodiscard]] std::uintptr_t address(std::size_t word) const {
        return reinterpret_cast<std::uintptr_t>(&words[word]);
    }

    std::span<const ibv_wc> poll() {
        const int count = ibv_poll_cq(cq.get(), static_cast<int>(polled.size()), polled.data());
        require(count >= 0, "ibv_poll_cq");
        const std::span<const ibv_wc> done(polled.data(), static_cast<std::size_t>(count));
        for (const ibv_wc& one : done) {
            if (one.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(one.status));
        }
        return done;
    }

    Pages<std::uint64_t> words{2 * depth, MAP_PRIVATE};
    Owned<ibv_mr> mr = own(ibv_reg_mr(pd.get(), words.data(), words.bytes(), access), "ibv_reg_mr");
    Owned<ibv_cq> cq = own(ibv_create_cq(context.get(), 4 * depth, nullptr, nullptr, 0), "ibv_create_cq");
    std::array<ibv_wc, 16> polled{};
    ibv_qp_attr settings{.path_mtu = IBV_MTU_4096,
                         .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                         .ah_attr = {.grh = {.hop_limit = 1}, .port_num = 1},
                         .min_rnr_timer = 1,
                         .port_num = 1,
                         .timeout = 18,
                         .retry_cnt = 7,
                         .rnr_retry = 7};
};

constexpr int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr int to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
constexpr int to_send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;

constexpr std::size_t signal_every = 64;
constexpr std::size_t warm_up = 1024 * signal_every;
constexpr std::size_t timed = 8192 * signal_every;

struct Directory {
    std::atomic<bool> ready;  // Release and acquire publish the numbers.
    std::atomic<bool> finished;
    std::array<std::uint32_t, max_targets> numbers;
};

// Each message holds its own number, and must reach the target whose turn it is.
void serve_targets(Directory& directory, std::size_t count) {
    Port port;
    ibv_srq_init_attr wanted{.attr = {.max_wr = 2 * depth, .max_sge = 1}};
    const auto srq = own(ibv_create_srq(port.pd.get(), &wanted), "ibv_create_srq");
    const auto receive = [&](std::uint64_t word) {
        ibv_sge piece{port.address(word), 8, port.mr->lkey};
        ibv_recv_wr request{word, nullptr, &piece, 1};
        ibv_recv_wr* bad = nullptr;
        check(ibv_post_srq_recv(srq.get(), &request, &bad), "ibv_post_srq_recv");
    };
    std::vector<Owned<ibv_qp>> targets(count);
    for (std::size_t i = 0; i < count; ++i) {
        targets[i] = port.create({.srq = srq.get(), .qp_type = IBV_QPT_DRIVER},
                                 {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                  .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = dc_key}});
        port.raise(targets[i].get(), {to_init | IBV_QP_ACCESS_FLAGS, to_receive});
        directory.numbers.at(i) = targets[i]->qp_num;
    }
    for (std::uint64_t word = 0; word < 2 * depth; ++word) receive(word);
    directory.ready = true;
    for (std::size_t number = 0; number < warm_up + timed;) {
        for (const ibv_wc& done : port.poll()) {
            if (port.words[done.wr_id] != number || done.qp_num != directory.numbers.at(number % count)) {
                throw std::runtime_error("message " + std::to_string(number) + " went astray");
            }
            ++number;
            receive(done.wr_id);
        }
    }
    while (!directory.finished) std::this_thread::yield();
}

void send_to_targets(Directory& directory, std::size_t count) {
    Port port;
    const auto qp = port.create({.cap = {.max_send_wr = depth, .max_send_sge = 1, .max_inline_data = 8},
                                 .qp_type = IBV_QPT_DRIVER,
                                 .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                 .send_ops_flags = IBV_QP_EX_WITH_SEND},
                                {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = {MLX5DV_DCTYPE_DCI}});
    port.raise(qp.get(), {to_init, IBV_QP_PATH_MTU, to_send});
    const auto ah = own(ibv_create_ah(port.pd.get(), &port.settings.ah_attr), "ibv_create_ah");
    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(qp.get());
    mlx5dv_qp_ex* const direct = mlx5dv_qp_ex_from_ibv_qp_ex(builder);
    while (!directory.ready) std::this_thread::yield();

    std::uint64_t posted = 0;
    std::uint64_t completed = 0;
    const auto send_until = [&](std::size_t end) {
        for (; completed < end; completed += signal_every * port.poll().size()) {
            for (; posted < std::min(end, completed + depth); ++posted) {
                ibv_wr_start(builder);
                builder->wr_flags = (posted + 1) % signal_every == 0 ? IBV_SEND_SIGNALED : 0;
                ibv_wr_send(builder);
                mlx5dv_wr_set_dc_addr(direct, ah.get(), directory.numbers.at(posted % count), dc_key);
                ibv_wr_set_inline_data(builder, &posted, sizeof posted);
                check(ibv_wr_complete(builder), "ibv_wr_complete");
            }
        }
    };
    send_until(warm_up);
    report("messages_per_second", timed / seconds_of([&] { send_until(warm_up + timed); }));
    directory.finished = true;
}

void measure_targets(Cores cores, std::size_t count) {
    const Pages<Directory> directory(1, MAP_SHARED);
    Children children;
    children.start([&] { pin(cores.other), serve_targets(directory[0], count); });
    children.start([&] { pin(cores.ours), send_to_targets(directory[0], count); });
    children.join();
}

// An RC queue pair connected to itself, with its own CQ, driven by loads and stores alone.
class RawLoop {
public:
    RawLoop() : qp_(port_.create({.cap = {.max_send_wr = 16, .max_send_sge = 1}, .qp_type = IBV_QPT_RC}, {})) {
        constexpr int connection = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        port_.raise(qp_.get(), {to_init | IBV_QP_ACCESS_FLAGS, to_receive | connection, to_send});
        mlx5dv_obj object{.qp = {qp_.get(), &queues_}, .cq = {port_.cq.get(), &completions_}};
        check(mlx5dv_init_obj(&object, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ), "mlx5dv_init_obj");
    }

    // Writes one word, and returns the time from ringing to seeing the CQE.
    double write_seconds() {
        struct alignas(MLX5_SEND_WQE_BB) Write {
            mlx5_wqe_ctrl_seg control;
            mlx5_wqe_raddr_seg remote;
            mlx5_wqe_data_seg data;
        };
        Write& wqe = static_cast<Write*>(queues_.sq.buf)[count_ % queues_.sq.wqe_cnt];
        mlx5dv_set_ctrl_seg(&wqe.control, static_cast<std::uint16_t>(count_), MLX5_OPCODE_RDMA_WRITE, 0, qp_->qp_num,
                            MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
        wqe.remote = {htobe64(port_.address(depth)), htobe32(port_.mr->rkey), 0};
        mlx5dv_set_data_seg(&wqe.data, 8, port_.mr->lkey, port_.address(0));
        std::uint64_t doorbell = 0;
        std::memcpy(&doorbell, &wqe, sizeof doorbell);
        mlx5_cqe64& cqe = static_cast<mlx5_cqe64*>(completions_.buf)[count_ % completions_.cqe_cnt];
        const unsigned owner = count_ / completions_.cqe_cnt % 2;
        port_.words[0] = ++count_;

        // The releases pair with the NIC's loads, and the acquire with its store of the CQE's last byte.
        unsigned last = 0;
        const double seconds = seconds_of([&] {
            __atomic_store_n(&queues_.dbrec[MLX5_SND_DBR], htobe32(count_ & 0xffffU), __ATOMIC_RELEASE);
            __atomic_store_n(static_cast<std::uint64_t*>(queues_.bf.reg), doorbell, __ATOMIC_RELEASE);
            do {
                last = __atomic_load_n(&cqe.op_own, __ATOMIC_ACQUIRE);
            } while (last >> 4U == MLX5_CQE_INVALID || (last & 1U) != owner);
        });
        if (last >> 4U != MLX5_CQE_REQ || port_.words[depth] != count_) throw std::runtime_error("a raw write failed");
        __atomic_store_n(completions_.dbrec, htobe32(count_ & 0xffffffU), __ATOMIC_RELEASE);
        return seconds;
    }

private:
    Port port_;
    Owned<ibv_qp> qp_;
    mlx5dv_qp queues_{};
    mlx5dv_cq completions_{};
    std::uint32_t count_ = 0;
};

void measure_doorbell(Cores cores, std::size_t count, std::chrono::microseconds rest) {
    // Any thread that the library starts stays behind on the other core.
    pin(cores.other);
    RawLoop loop;
    pin(cores.ours);
    std::vector<double> samples(count);
    for (double& sample : samples) {
        std::this_thread::sleep_for(rest);
        sample = loop.write_seconds();
    }
    report("ns", median(samples) * 1e9);
}

void measure_idle(std::size_t count) {
    std::deque<RawLoop> loops(count);
    for (RawLoop& loop : loops) loop.write_seconds();
    const std::clock_t before = std::clock();
    const double seconds = seconds_of([] { std::this_thread::sleep_for(std::chrono::seconds(2)); });
    report("share", static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / seconds);
}

constexpr const char* usage =
    "usage: mlx5-direct targets CPU CPU TARGETS\n"
    "       mlx5-direct doorbell CPU CPU RINGS REST_US\n"
    "       mlx5-direct idle CPU CPU QUEUE_PAIRS";

void measure(const std::vector<std::string_view>& words) {
    if (words.size() < 4) throw std::invalid_argument(usage);
    const Cores cores{parse_number(words[1], 0, CPU_SETSIZE - 1), parse_number(words[2], 0, CPU_SETSIZE - 1)};
    if (words.size() == 4 && words[0] == "targets") {
        measure_targets(cores, parse_number(words[3], 1, max_targets));
    } else if (words.size() == 5 && words[0] == "doorbell") {
        measure_doorbell(cores, parse_number(words[3], 1, 10'000'000),
                         std::chrono::microseconds(parse_number(words[4], 0, 1'000'000)));
    } else if (words.size() == 4 && words[0] == "idle") {
        measure_idle(parse_number(words[3], 1, 1000));
    } else {
        throw std::invalid_argument(usage);
    }
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::measure({argv + 1, argv + argc}); });
}
