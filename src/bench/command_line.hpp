// The definitions of the options of `anyverbs bench`. The command `anyverbs` describes them too, in its manual pages
// and shell completion, and links nothing of the benchmark.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "bench/options.hpp"

namespace anyverbs::bench {

inline constexpr const char* footer = R"(Examples:
  anyverbs bench
  anyverbs bench write --shareable --size 8-64M
  anyverbs bench send --size 64K,1M --cold --consume --json
  anyverbs bench --listen 7471                On one host...
  anyverbs bench --connect 192.0.2.1:7471     ...and on another

It uses RDMA hardware where there is some, and otherwise the software NIC, which obeys the
variables of `anyverbs run`. To demand the software NIC: anyverbs run -- anyverbs bench)";

// Adds the options to `app`, which writes what it parses here.
struct CommandLine {
    explicit CommandLine(CLI::App& app) {
        app.description("Measures latency, rate and bandwidth between two processes, and checks the data.");
        app.allow_extras()->footer(footer)->option_defaults()->ignore_case();
        const auto list = [&](const char* name, std::vector<std::string>& words, const char* help, const char* type) {
            return app.add_option(name, words, help)->delimiter(',')->allow_extra_args(false)->type_name(type);
        };
        measuring = {
            app.add_option("OPERATION", operations, "send, write or read. Default: all three")
                ->delimiter(',')
                ->type_name(""),
            list("--size", sizes, "Sizes, or ranges that double, such as 8-64M. Default: 8,512,4K,64K,1M", "SIZE,"),
            app.add_flag("--shareable", options.workload.shareable, "Use shareable memory in place of ordinary memory"),
            app.add_flag("--cold", options.workload.cold, "Go round 128 MiB of buffers in place of reusing one"),
            app.add_flag("--consume", options.workload.consume, "The receiver reads every byte that it gets"),
            app.add_option("--time", time, "The least that each measurement lasts. Default: 100ms")->type_name("TIME"),
            app.add_flag("--json", options.json, "Print JSON in place of the table"),
        };
        one_host = {
            app.add_option("--device", options.device, "Default: the first whose port is active")->type_name("NAME"),
            list("--cpus", cpus, "Where the two processes run. Default: the first two allowed", "A,B"),
        };
        listen = app.add_option("--listen", address, "Serve one run from another host")->type_name("[HOST:]PORT");
        connect = app.add_option("--connect", address, "Measure against a host that listens")->type_name("[HOST:]PORT");
    }
    CommandLine(const CommandLine&) = delete;
    CommandLine& operator=(const CommandLine&) = delete;

    Options options;  // Only those that need no checking.
    std::vector<std::string> operations{operation_names.begin(), operation_names.end()};
    std::vector<std::string> sizes{"8", "512", "4K", "64K", "1M"};
    std::vector<std::string> cpus;
    std::string time = "100ms";
    std::string address;

    std::vector<const CLI::Option*> measuring;
    std::vector<const CLI::Option*> one_host;
    const CLI::Option* listen = nullptr;
    const CLI::Option* connect = nullptr;
};

}  // namespace anyverbs::bench
