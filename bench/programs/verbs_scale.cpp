// How a verbs device behaves with many queue pairs, many processes and large regions. Plain libibverbs only.
#include "verbs_scale.hpp"

#include <sys/resource.h>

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
    "       verbs-scale register BYTES\n"
    "       verbs-scale limits";

void measure(const std::vector<std::string_view>& words) {
    // The hard limit too, so that no library can raise it.
    const rlimit descriptors{.rlim_cur = 1024, .rlim_max = 1024};
    require(setrlimit(RLIMIT_NOFILE, &descriptors) == 0, "setrlimit");

    if (words.size() == 4 && words[0] == "mesh") {
        measure_mesh({.processes = parse_number(words[1], 2, max_mesh_processes),
                      .queue_pairs_per_peer = parse_number(words[2], 1, 1'000'000),
                      .idle_time = std::chrono::milliseconds(parse_number(words[3], 0, 3'600'000))});
    } else if (words.size() == 3 && words[0] == "all-to-all") {
        measure_all_to_all(parse_number(words[1], 2, max_mesh_processes), parse_number(words[2], 1, 1'000'000'000));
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
