// `anyverbs top --json`.
#include <fmt/core.h>

#include <string_view>

#include "cli/text.hpp"
#include "cli/top_formats.hpp"

namespace anyverbs::cli {
namespace {

std::string json_pid(pid_t pid) { return pid != 0 ? std::to_string(pid) : "null"; }

std::string json_queue(const settings::QueueStatus& queue, std::string_view more = "") {
    return queue.size != 0 ? fmt::format(R"({{"used": {}, "size": {}{}}})", queue.used, queue.size, more) : "null";
}

std::string traffic_members(const settings::TrafficStatus& counts, const Rates& rates) {
    return fmt::format(
        R"("requests": {}, "request_bytes": {}, "receives": {}, "receive_bytes": {}, "served": {}, "served_bytes": {}, )"
        R"("retries": {}, "errors": {}, "per_second": {{"requests": {:.0f}, "request_bytes": {:.0f}, )"
        R"("receives": {:.0f}, "receive_bytes": {:.0f}, "served": {:.0f}, "served_bytes": {:.0f}}})",
        counts.requests, counts.request_bytes, counts.receives, counts.receive_bytes, counts.served,
        counts.served_bytes, counts.retries, counts.errors, rates.requests, rates.request_bytes, rates.receives,
        rates.receive_bytes, rates.served, rates.served_bytes);
}

std::string json_queue_pair(const QueuePairView& pair) {
    const settings::QueuePairStatus& status = pair.status;
    const std::string peer = fmt::format(R"({{"qp": {}, "pid": {}, "host": {}}})", status.peer, json_pid(pair.peer_pid),
                                         json_text_or_null(pair.peer_host));
    return fmt::format(R"({{"qp": {}, "device": {}, "type": {}, "state": {}, "peer": {}, "send_queue": {}, )"
                       R"("receive_queue": {}, "send_cq": {}, "receive_cq": {}, {}}})",
                       status.number, json_text(pair.device), json_text(pair.type), json_text(pair.state),
                       status.peer != 0 ? peer : "null", json_queue(status.sends),
                       json_queue(status.receives, fmt::format(R"(, "shared": {})", status.shares_receives != 0)),
                       json_queue(status.send_completions), json_queue(status.receive_completions),
                       traffic_members(status.traffic, pair.rates));
}

std::string json_process(const ProcessView& process) {
    std::string text = fmt::format(R"({{"pid": {}, "program": {}, "fabric": {}, "host": {}, "status": "{}", )",
                                   json_pid(process.pid), json_text(process.program), json_text(process.fabric),
                                   json_text_or_null(process.host_name()), name_of(process.condition));
    if (process.condition == Condition::running) {
        text += fmt::format(R"({}, "resent_packets": {}, )", traffic_members(process.status.traffic, process.rates),
                            process.status.resent_packets);
    }
    return text + fmt::format(R"("queue_pairs": {}}})", json_list(process.queue_pairs, json_queue_pair, "    "));
}

}  // namespace

std::string as_json(const Survey& survey) {
    return fmt::format(R"({{"processes": {}}})", json_list(survey.processes(), json_process, "  "));
}

}  // namespace anyverbs::cli
