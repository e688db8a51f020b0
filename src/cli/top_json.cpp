// `anyverbs top --json`.
#include <fmt/core.h>

#include <bit>
#include <string_view>

#include "cli/top_formats.hpp"

namespace anyverbs::cli {
namespace {

// Takes one character of UTF-8 from the front. A byte that begins none counts as the replacement character.
std::uint32_t take_character(std::string_view& text) {
    constexpr std::uint32_t replacement = 0xfffd;
    constexpr std::array<std::uint32_t, 5> least{0, 0, 0x80, 0x800, 0x10000};
    const auto first = static_cast<unsigned char>(text.front());
    const std::size_t length = std::countl_one(first);
    text.remove_prefix(1);
    if (length == 0) return first;
    if (length == 1 || length > 4 || length - 1 > text.size()) return replacement;
    std::uint32_t code = first & 0x7fU >> length;
    for (const char next : text.substr(0, length - 1)) {
        if ((next & 0xc0) != 0x80) return replacement;
        code = code << 6 | (next & 0x3f);
    }
    if (code < least[length] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff)) return replacement;
    text.remove_prefix(length - 1);
    return code;
}

std::string json_text(std::string_view text) {
    std::string result = "\"";
    while (!text.empty()) {
        if (const std::uint32_t code = take_character(text); code > 0xffff) {
            result += fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
        } else if (code < ' ' || code > '~' || code == '"' || code == '\\') {
            result += fmt::format("\\u{:04x}", code);
        } else {
            result += static_cast<char>(code);
        }
    }
    return result + '"';
}

std::string json_pid(pid_t pid) { return pid != 0 ? std::to_string(pid) : "null"; }

std::string json_queue(const settings::QueueStatus& queue, std::string_view more = "") {
    return queue.size != 0 ? fmt::format(R"({{"used": {}, "size": {}{}}})", queue.used, queue.size, more) : "null";
}

std::string traffic_members(const settings::TrafficStatus& counts, const Rates& rates) {
    return fmt::format(
        R"("requests": {}, "request_bytes": {}, "receives": {}, "receive_bytes": {}, "retries": {}, "errors": {}, )"
        R"("per_second": {{"requests": {:.0f}, "request_bytes": {:.0f}, "receives": {:.0f}, "receive_bytes": {:.0f}}})",
        counts.requests, counts.request_bytes, counts.receives, counts.receive_bytes, counts.retries, counts.errors,
        rates.requests, rates.request_bytes, rates.receives, rates.receive_bytes);
}

std::string json_queue_pair(const QueuePairView& pair) {
    const settings::QueuePairStatus& status = pair.status;
    const std::string peer = fmt::format(R"({{"qp": {}, "pid": {}, "host": {}}})", status.peer, json_pid(pair.peer_pid),
                                         pair.peer_host.empty() ? "null" : json_text(pair.peer_host));
    return fmt::format(R"({{"qp": {}, "device": {}, "type": {}, "state": {}, "peer": {}, "send_queue": {}, )"
                       R"("receive_queue": {}, "send_cq": {}, "receive_cq": {}, {}}})",
                       status.number, json_text(pair.device), json_text(pair.type), json_text(pair.state),
                       status.peer != 0 ? peer : "null", json_queue(status.sends),
                       json_queue(status.receives, fmt::format(R"(, "shared": {})", status.shares_receives != 0)),
                       json_queue(status.send_completions), json_queue(status.receive_completions),
                       traffic_members(status.traffic, pair.rates));
}

// One item to a line.
template <class Item>
std::string json_list(const std::vector<Item>& items, std::string (*describe)(const Item&), std::string_view indent) {
    std::string list = "[";
    for (const Item& item : items) list += fmt::format("{}\n{}{}", list.size() > 1 ? "," : "", indent, describe(item));
    return list + "]";
}

std::string json_process(const ProcessView& process) {
    std::string text =
        fmt::format(R"({{"pid": {}, "program": {}, "fabric": {}, "status": "{}", )", json_pid(process.pid),
                    json_text(process.program), json_text(process.fabric), name_of(process.condition));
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
