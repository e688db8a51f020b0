// `anyverbs top` for people: a table of processes, and one of queue pairs.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <string_view>
#include <tuple>

#include "cli/text.hpp"
#include "cli/top_formats.hpp"

namespace anyverbs::cli {
namespace {

using Lines = std::vector<std::string>;
using Row = std::vector<std::string>;

struct Column {
    const char* title;
    bool is_number;
    int dispensability;  // In a narrow window the highest goes first, and zero never.
};

// In at most five characters.
std::string brief(double value) {
    if (value < 9999.5) return fmt::format("{:.0f}", value);
    std::string_view units = "kMGTPE";
    for (value /= 1000; value >= 999.5 && units.size() > 1; value /= 1000) units.remove_prefix(1);
    return fmt::format("{:.{}f}{}", value, value < 99.95 ? 1 : 0, units.front());
}

std::string counted(std::size_t count, const char* one, const char* many) {
    return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string pid_cell(pid_t pid) { return pid != 0 ? std::to_string(pid) : "?"; }

std::string fill_cell(const settings::QueueStatus& queue) {
    return queue.size != 0 ? fmt::format("{}/{}", queue.used, queue.size) : "-";
}

std::string peer_cell(const QueuePairView& pair) {
    if (pair.status.peer == 0) return "-";
    return fmt::format("{:#x}@{}", pair.status.peer, pair.peer_host.empty() ? pid_cell(pair.peer_pid) : pair.peer_host);
}

// Both tables end with these.
void add_traffic_columns(std::vector<Column>& columns) {
    columns.insert(columns.end(), {{"REQ/s", true, 0},
                                   {"BYTES/s", true, 1},
                                   {"RECV/s", true, 3},
                                   {"BYTES/s", true, 6},
                                   {"RETRY", true, 0},
                                   {"ERR", true, 0}});
}

void add_traffic_cells(Row& row, const settings::TrafficStatus& counts, const Rates& rates, std::uint64_t resent = 0) {
    for (const double value :
         {rates.requests, rates.request_bytes, rates.receives + rates.served, rates.receive_bytes + rates.served_bytes,
          static_cast<double>(counts.retries + resent), static_cast<double>(counts.errors)})
        row.push_back(brief(value));
}

// What is in trouble comes first, and then what is busy.
auto claim_to_attention(bool in_trouble, const settings::TrafficStatus& counts, const Rates& rates) {
    return std::tuple(in_trouble || counts.errors != 0, rates.requests + rates.receives + rates.served, counts.retries);
}

// Every cell is escaped here, and nowhere else.
void add_table(const std::vector<Column>& columns, std::vector<Row> rows, std::size_t width, Lines& lines) {
    Row& titles = *rows.emplace(rows.begin());
    for (const Column& column : columns) titles.emplace_back(column.title);
    std::vector<std::size_t> widths(columns.size());  // With the gap. Zero for one that is left out.
    for (Row& row : rows) {
        row.resize(columns.size(), "-");
        for (std::size_t i = 0; i < columns.size(); ++i)
            widths[i] = std::max(widths[i], (row[i] = printable(row[i])).size() + 1);
    }
    for (int rank = static_cast<int>(columns.size()); rank > 0; --rank) {
        for (std::size_t i = 0; i < columns.size(); ++i) {
            if (columns[i].dispensability == rank && std::reduce(widths.begin(), widths.end()) - 1 > width)
                widths[i] = 0;
        }
    }
    lines.emplace_back();
    for (const Row& row : rows) {
        std::string& line = lines.emplace_back();
        for (std::size_t i = 0; i < columns.size(); ++i) {
            if (widths[i] == 0) continue;
            const std::string padding(widths[i] - 1 - row[i].size(), ' ');
            line += (columns[i].is_number ? padding + row[i] : row[i] + padding) + ' ';
        }
        line.pop_back();
    }
}

// Sorts the items, and keeps those that fit in `room` lines together with the note about the rest, which it returns.
template <class Item, class Claim>
std::string keep_foremost(std::vector<Item>& items, std::size_t room, Claim claim) {
    std::ranges::stable_sort(items, std::greater{}, claim);
    if (items.size() <= room) return "";
    const std::size_t all = items.size();
    items.resize(std::max<std::size_t>(room, 1) - 1);
    return fmt::format("and {} more, which --json lists", all - items.size());
}

void add_processes(const Survey& survey, Window window, Lines& lines) {
    std::vector<const ProcessView*> shown;
    for (const ProcessView& process : survey.processes()) shown.push_back(&process);
    const std::string note = keep_foremost(shown, window.rows / 3, [](const ProcessView* process) {
        return claim_to_attention(process->condition != Condition::running, process->status.traffic, process->rates);
    });
    std::vector<Column> columns{
        {"PID", true, 0}, {"PROGRAM", false, 0}, {"FABRIC", false, 4}, {"STATUS", false, 0}, {"QPS", true, 2}};
    const bool has_hosts =
        std::ranges::any_of(survey.processes(), [](const ProcessView& process) { return process.host.has_value(); });
    constexpr int host_column = 3;
    if (has_hosts) columns.insert(columns.begin() + host_column, {"HOST", false, 0});
    add_traffic_columns(columns);
    constexpr std::size_t longest_program = 24;
    std::vector<Row> rows;
    for (const ProcessView* process : shown) {
        Row& row = rows.emplace_back(Row{pid_cell(process->pid), process->program.substr(0, longest_program),
                                         process->fabric, name_of(process->condition)});
        if (has_hosts) row.insert(row.begin() + host_column, process->host ? process->host_name() : "-");
        if (process->condition != Condition::running) continue;
        row.push_back(std::to_string(process->queue_pairs.size()));
        add_traffic_cells(row, process->status.traffic, process->rates, process->status.resent_packets);
    }
    add_table(columns, std::move(rows), window.columns, lines);
    if (!note.empty()) lines.push_back(note);
}

using OwnedPair = std::pair<pid_t, const QueuePairView*>;

void add_queue_pairs(std::vector<OwnedPair> shown, Window window, Lines& lines) {
    const std::size_t room = window.rows - std::min(window.rows, lines.size() + 2);
    const std::string note = keep_foremost(shown, room, [](const OwnedPair& owned) {
        return claim_to_attention(owned.second->state == "ERR", owned.second->status.traffic, owned.second->rates);
    });
    std::vector<Column> columns{{"PID", true, 0},     {"QP", false, 0},    {"DEVICE", false, 8}, {"TYPE", false, 0},
                                {"STATE", false, 0},  {"PEER", false, 0},  {"SQ", true, 0},      {"RQ", true, 0},
                                {"SEND-CQ", true, 5}, {"RECV-CQ", true, 4}};
    add_traffic_columns(columns);
    std::vector<Row> rows;
    for (const auto& [pid, pair] : shown) {
        const settings::QueuePairStatus& status = pair->status;
        rows.push_back({pid_cell(pid), fmt::format("{:#x}", status.number), pair->device, pair->type, pair->state,
                        peer_cell(*pair), fill_cell(status.sends),
                        (status.shares_receives != 0 ? "*" : "") + fill_cell(status.receives),
                        fill_cell(status.send_completions), fill_cell(status.receive_completions)});
        add_traffic_cells(rows.back(), status.traffic, pair->rates);
    }
    add_table(columns, std::move(rows), window.columns, lines);
    if (!note.empty()) lines.push_back(note);
}

}  // namespace

std::string as_tables(const Survey& survey, Window window) {
    std::vector<OwnedPair> pairs;
    for (const ProcessView& process : survey.processes()) {
        for (const QueuePairView& pair : process.queue_pairs) pairs.emplace_back(process.pid, &pair);
    }
    Lines lines{fmt::format("{} and {} on {}", counted(survey.processes().size(), "process", "processes"),
                            counted(pairs.size(), "queue pair", "queue pairs"),
                            survey.fabric().empty() ? "all fabrics" : "fabric " + survey.fabric())};
    if (survey.processes().empty()) {
        lines.insert(lines.end(), {"", "A program appears here once it has made a queue pair, or listens."});
    } else {
        add_processes(survey, window, lines);
    }
    if (!pairs.empty()) add_queue_pairs(std::move(pairs), window, lines);

    lines.resize(std::min(lines.size(), window.rows));
    std::string text;
    for (const std::string& line : lines) text.append(line, 0, window.columns).push_back('\n');
    text.pop_back();
    return text;
}

}  // namespace anyverbs::cli
