// How a verbs device behaves with many queue pairs, many processes and large regions. Plain libibverbs only.
#include "verbs_scale.hpp"

#include <sys/resource.h>

#include <array>
#include <fstream>

namespace anyverbs::bench {

ibv_qp* create_queue_pair(const Device& device, ibv_cq* cq, std::uint32_t depth, std::uint32_t sges) {
    ibv_qp_init_attr attr{};
    attr.send_cq = attr.recv_cq = cq;
    attr.cap.max_send_wr = attr.cap.max_recv_wr = depth;
    attr.cap.max_send_sge = attr.cap.max_recv_sge = sges;
    attr.qp_type = IBV_QPT_RC;
    attr.sq_sig_all = 1;
    return ibv_create_qp(device.pd.get(), &attr);
}

void connect(ibv_qp* qp, const Address& peer, const ibv_port_attr& link) {
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_INIT;
    attr.port_num = port;
    attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
          "ibv_modify_qp to INIT");

    attr.qp_state = IBV_QPS_RTR;
    attr.path_mtu = link.active_mtu;
    attr.dest_qp_num = peer.qp_number;
    attr.max_dest_rd_atomic = queue_depth;
    attr.min_rnr_timer = 12;
    attr.ah_attr.port_num = port;
    attr.ah_attr.dlid = peer.lid;
    attr.ah_attr.is_global = link.link_layer == IBV_LINK_LAYER_ETHERNET ? 1 : 0;
    attr.ah_attr.grh.dgid = peer.gid;
    attr.ah_attr.grh.hop_limit = 1;
    check(ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
          "ibv_modify_qp to RTR");

    attr.qp_state = IBV_QPS_RTS;
    attr.timeout = 18;
    attr.retry_cnt = attr.rnr_retry = 7;
    attr.max_rd_atomic = queue_depth;
    check(ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                            IBV_QP_MAX_QP_RD_ATOMIC),
          "ibv_modify_qp to RTS");
}

void post_one(ibv_qp* qp, ibv_wr_opcode opcode, const ibv_mr& local, const ibv_mr& remote, std::size_t offset,
              std::size_t length) {
    ibv_sge sge{reinterpret_cast<std::uintptr_t>(local.addr) + offset, static_cast<std::uint32_t>(length), local.lkey};
    ibv_send_wr request{};
    request.sg_list = &sge;
    request.num_sge = 1;
    request.opcode = opcode;
    request.wr.rdma = {reinterpret_cast<std::uintptr_t>(remote.addr) + offset, remote.rkey};
    ibv_send_wr* refused = nullptr;
    check(ibv_post_send(qp, &request, &refused), "ibv_post_send");
}

void post_one_receive(ibv_qp* qp, const ibv_mr& local) {
    ibv_sge sge{reinterpret_cast<std::uintptr_t>(local.addr) + 256, 8, local.lkey};
    ibv_recv_wr request{.wr_id = 0, .next = nullptr, .sg_list = &sge, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    check(ibv_post_recv(qp, &request, &refused), "ibv_post_recv");
}

std::size_t poll_some(ibv_cq* cq, std::size_t most) {
    std::array<ibv_wc, queue_depth> completions;
    const int found = ibv_poll_cq(cq, static_cast<int>(std::min(most, completions.size())), completions.data());
    if (found < 0) throw std::runtime_error("ibv_poll_cq failed");
    for (const ibv_wc& completion : std::span(completions).first(found)) {
        if (completion.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(completion.status));
    }
    return found;
}

void await_completions(ibv_cq* cq, std::size_t count) {
    while (count != 0) count -= poll_some(cq, count);
}

double status_bytes(std::string_view field, const char* file) {
    std::ifstream status(file);
    for (std::string line; std::getline(status, line);) {
        if (line.starts_with(field)) return std::stod(line.substr(field.size() + 1)) * 1024;
    }
    throw std::runtime_error(std::string(file) + " has no " + std::string(field));
}

namespace {

constexpr const char* usage =
    "usage: verbs-scale mesh PROCESSES QUEUE_PAIRS_PER_PEER IDLE_MS\n"
    "       verbs-scale all-to-all PROCESSES ROUNDS\n"
    "       verbs-scale threads local|send|write CPU...\n"
    "       verbs-scale growth mappings|descriptors|timers|waiting|connect|check COUNT\n"
    "       verbs-scale pages write|read PAGE_BYTES REGION_BYTES CPU PEER_CPU PASSES\n"
    "       verbs-scale pieces write|read CPU PEER_CPU PASSES BYTES...\n"
    "       verbs-scale register BYTES\n"
    "       verbs-scale limits";

void measure(const std::vector<std::string_view>& words) {
    const auto load_from = [&](std::size_t first) {
        return PageLoad{
            words[1] == "read",
            {parse_number(words[first], 0, CPU_SETSIZE - 1), parse_number(words[first + 1], 0, CPU_SETSIZE - 1)},
            parse_number(words[first + 2], 1, 1000)};
    };
    if (words.size() == 3 && words[0] == "growth") return measure_growth(words[1], parse_number(words[2], 2, 65'536));
    // The hard limit too, so that no library can raise it.
    const rlimit descriptors{.rlim_cur = 1024, .rlim_max = 1024};
    require(setrlimit(RLIMIT_NOFILE, &descriptors) == 0, "setrlimit");

    if (words.size() == 4 && words[0] == "mesh") {
        measure_mesh({.processes = parse_number(words[1], 2, max_mesh_processes),
                      .queue_pairs_per_peer = parse_number(words[2], 1, 1'000'000),
                      .idle_time = std::chrono::milliseconds(parse_number(words[3], 0, 3'600'000))});
    } else if (words.size() == 3 && words[0] == "all-to-all") {
        measure_all_to_all(parse_number(words[1], 2, max_mesh_processes), parse_number(words[2], 1, 1'000'000'000));
    } else if (words.size() >= 3 && words[0] == "threads") {
        std::vector<std::size_t> cpus;
        for (const std::string_view word : std::span(words).subspan(2))
            cpus.push_back(parse_number(word, 0, CPU_SETSIZE - 1));
        measure_threads(words[1], cpus);
    } else if (words.size() == 7 && words[0] == "pages" && (words[1] == "write" || words[1] == "read")) {
        PageLoad load = load_from(4);
        load.scatter_pages(parse_number(words[2], 8, 1U << 30U), parse_number(words[3], 8, std::size_t{1} << 40U));
        measure_pages(load);
    } else if (words.size() > 5 && words[0] == "pieces" && (words[1] == "write" || words[1] == "read")) {
        PageLoad load = load_from(2);
        for (std::size_t i = 5; i != words.size(); ++i) load.add_piece(parse_number(words[i], 8, 1U << 30U));
        measure_pages(load);
    } else if (words.size() == 2 && words[0] == "register") {
        measure_registration(parse_number(words[1], 1, std::size_t{1} << 40U));
    } else if (words.size() == 1 && words[0] == "limits") {
        check_limits();
    } else {
        throw std::invalid_argument(usage);
    }
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::measure({argv + 1, argv + argc}); });
}
