#include "bench/session.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <anyverbs/backend.hpp>
#include <array>
#include <functional>
#include <stdexcept>

#include "bench/link.hpp"
#include "bench/report.hpp"

namespace anyverbs::bench {
namespace {

using Seconds = std::chrono::duration<double>;

// With fewer, one stall of the machine would be the result.
constexpr std::uint64_t shortest_run = 11;
// Each is kept, to find the median.
constexpr std::uint64_t max_pings = 10'000'000;

// A trial on the line. A size of 0 ends the session.
using Order = std::array<std::uint32_t, 6>;

Order order_of(const Trial& trial) {
    const auto [shareable, cold, consume] = trial.workload;
    return {trial.size, static_cast<std::uint32_t>(trial.operation), trial.streams, shareable, cold, consume};
}

Trial trial_of(const Order& order) {
    const auto [size, operation, streams, shareable, cold, consume] = order;
    if (size > max_size || operation >= operation_names.size()) {
        throw std::runtime_error(fmt::format("the other side asks for operation {} on {} bytes", operation, size));
    }
    return {static_cast<Operation>(operation), size, streams != 0, {shareable != 0, cold != 0, consume != 0}};
}

void compare_versions(Line& line) {
    const std::string ours = fmt::format("anyverbs bench {}", version());
    line.tell(ours);
    if (!std::ranges::equal(line.hear(), Bytes(ours))) {
        throw std::runtime_error("the other side is not " + ours + ". Run the same version on both hosts");
    }
}

// Makes ever longer runs of messages, until one lasts for `time` or has `most`. Returns the rate of that one.
double lead_runs(Link& link, Line& line, Seconds time, std::uint64_t most,
                 const std::function<void(std::uint64_t)>& run) {
    std::uint64_t total = 0;
    const auto timed = [&](std::uint64_t count) {
        line.tell_value(count);
        line.hear();
        const Clock::time_point start = Clock::now();
        run(count);
        line.hear();
        total += count;
        return Seconds(Clock::now() - start);
    };
    std::uint64_t count = link.warm_up_count();
    timed(count);
    count = shortest_run;
    Seconds taken = timed(count);
    while (taken < time && count < most) {
        const double growth = std::min(1.2 * time / taken, 30.0);
        count = std::min(most, 1 + static_cast<std::uint64_t>(growth * static_cast<double>(count)));
        taken = timed(count);
    }
    line.tell_value(std::uint64_t{0});
    link.verify(total);
    line.meet();
    return static_cast<double>(count) / taken.count();
}

void follow_runs(Link& link, Line& line) {
    std::uint64_t total = 0;
    while (const auto count = line.hear_value<std::uint64_t>()) {
        line.tell({});
        link.serve(count);
        line.tell({});
        total += count;
    }
    link.verify(total);
    line.meet();
}

double quantile(std::vector<float>& samples, std::ptrdiff_t percent) {
    const auto place = samples.begin() + std::ssize(samples) * percent / 100;
    std::ranges::nth_element(samples, place);
    return *place;
}

Result measure(const ProtectionDomain& domain, Line& line, const Options& options, Operation operation,
               std::uint32_t size) {
    Result result{operation, size, obstacle(domain.device(), operation, size)};
    if (!result.skipped.empty()) return result;
    for (const bool streams : {false, true}) {
        const Trial trial{operation, size, streams, options.workload};
        line.tell_value(order_of(trial));
        Link link(domain, trial, Link::Role::initiator, line);
        if (streams) {
            result.messages_per_second =
                lead_runs(link, line, options.time, UINT64_MAX, [&](std::uint64_t count) { link.stream(count); });
            continue;
        }
        std::vector<float> latencies;
        lead_runs(link, line, options.time, max_pings, [&](std::uint64_t count) {
            latencies.resize(count);
            link.ping(latencies);
        });
        result.latency_ns = quantile(latencies, 50);
        result.latency_p99_ns = quantile(latencies, 99);
    }
    return result;
}

}  // namespace

std::vector<Result> lead(const ProtectionDomain& domain, Line& line, const Options& options) {
    compare_versions(line);
    std::vector<Result> results;
    Progress progress(options.operations.size() * options.sizes.size());
    for (const Operation operation : options.operations) {
        for (const std::uint32_t size : options.sizes) {
            progress.start(operation, size);
            results.push_back(measure(domain, line, options, operation, size));
        }
    }
    line.tell_value(Order{});
    return results;
}

void follow(const ProtectionDomain& domain, Line& line) {
    compare_versions(line);
    for (;;) {
        const Trial trial = trial_of(line.hear_value<Order>());
        if (trial.size == 0) return;
        Link link(domain, trial, Link::Role::target, line);
        follow_runs(link, line);
    }
}

}  // namespace anyverbs::bench
