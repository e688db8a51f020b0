#include "bench/report.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <anyverbs/backend.hpp>
#include <cstdio>

#include "bench/link.hpp"

namespace anyverbs::bench {
namespace {

constexpr const char* erase_line = "\r\033[K";

std::string size_name(std::uint32_t size) {
    if (size % (1U << 20U) == 0) return fmt::format("{} MiB", size >> 20U);
    if (size % (1U << 10U) == 0) return fmt::format("{} KiB", size >> 10U);
    return fmt::format("{} B", size);
}

std::string place(const Options& options) {
    if (options.form == Options::Form::connect) return "to " + (options.host.empty() ? "this host" : options.host);
    return options.cpus.empty() ? "on one host" : fmt::format("on CPUs {} and {}", options.cpus[0], options.cpus[1]);
}

std::string json_of(const Result& result) {
    const std::string what = fmt::format(R"("operation": "{}", "size": {})", name_of(result.operation), result.size);
    if (!result.skipped.empty()) return fmt::format(R"({{{}, "skipped": {:?}}})", what, result.skipped);
    return fmt::format(R"({{{}, "latency_ns": {:.1f}, "latency_p99_ns": {:.1f}, "messages_per_second": {:.3f}, )"
                       R"("bytes_per_second": {:.0f}}})",
                       what, result.latency_ns, result.latency_p99_ns, result.messages_per_second,
                       result.messages_per_second * result.size);
}

}  // namespace

Progress::Progress(std::size_t steps) : steps_(steps), is_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
    if (is_terminal_) std::fputs(erase_line, stderr);
}

void Progress::start(Operation operation, std::uint32_t size) {
    const std::string step = fmt::format("[{}/{}] {}, {}", ++started_, steps_, name_of(operation), size_name(size));
    std::fputs((is_terminal_ ? erase_line + step : step + "\n").c_str(), stderr);
}

std::string as_table(const Device& device, const Options& options, const std::vector<Result>& results) {
    const auto [shareable, cold, consume] = options.workload;
    std::string text =
        fmt::format("{} ({}, {}) {}: {} memory, {} buffers{}\n\n", device.info().name,
                    device.info().software ? "software" : "hardware", to_string(transport_of(device)), place(options),
                    shareable ? "shareable" : "ordinary", cold ? "cold" : "reused", consume ? ", read on arrival" : "");
    text += "           size   latency (us)    99% (us)     messages/s      GB/s\n";
    for (const Result& result : results) {
        text += fmt::format("{:5}{:>10}", name_of(result.operation), size_name(result.size));
        text += !result.skipped.empty() ? fmt::format("   skipped: {}\n", result.skipped)
                                        : fmt::format("{:15.3f}{:12.3f}{:15.0f}{:10.3f}\n", result.latency_ns / 1e3,
                                                      result.latency_p99_ns / 1e3, result.messages_per_second,
                                                      result.messages_per_second * result.size / 1e9);
    }
    return text;
}

std::string as_json(const Device& device, const Options& options, const std::vector<Result>& results) {
    const auto [shareable, cold, consume] = options.workload;
    const std::string cpus = options.cpus.empty() ? "null" : fmt::format("[{}, {}]", options.cpus[0], options.cpus[1]);
    std::string text =
        fmt::format(R"({{"version": "{}", "device": {:?}, "software": {}, "transport": "{}", "cpus": {},)"
                    "\n"
                    R"( "shareable": {}, "cold": {}, "consume": {}, "results": [)",
                    version(), device.info().name, device.info().software, to_string(transport_of(device)), cpus,
                    shareable, cold, consume);
    for (const Result& result : results) text += (&result == results.data() ? "\n  " : ",\n  ") + json_of(result);
    return text + "]}\n";
}

}  // namespace anyverbs::bench
