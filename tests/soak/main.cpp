// Random traffic under kills, execs, stops, forks, teardowns and remappings, held to a reference model. See
// docs/reliability.md.
#include <algorithm>
#include <charconv>
#include <iostream>
#include <map>
#include <new>
#include <optional>
#include <span>
#include <stdexcept>

#include "soak/memory.hpp"
#include "soak/report.hpp"
#include "soak/supervisor.hpp"
#include "support/user.hpp"

namespace anyverbs::soak {
namespace {

constexpr const char* usage =
    "Usage: ./dev soak [DURATION] [--seed N] [--operations N] [--kills N] [--one-host]\n"
    "  DURATION is in seconds, or ends in s, m or h (30m). N may end in k or M (million).\n"
    "  With --operations or --kills, the run ends when it has reached both, and fails if the time is up first.\n"
    "  With --operations, some sessions are long streams of small operations.\n";

using Units = std::map<std::string, std::uint64_t>;

std::uint64_t number(std::string text, const Units& units) {
    std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
    std::uint64_t value = 0;
    const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || !units.contains(rest)) throw std::invalid_argument("cannot use '" + text + "'");
    return value * units.at(rest);
}

struct Arguments {
    explicit Arguments(std::span<char*> words) {
        const Units counts{{"", 1}, {"k", 1'000}, {"m", 1'000'000}};
        const Units times{{"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}};
        const std::map<std::string, std::uint64_t*> options{
            {"--seed", &goal.seed}, {"--operations", &goal.operations}, {"--kills", &goal.kills}};
        for (std::size_t at = 0; at < words.size(); ++at) {
            const std::string word = words[at];
            if (word == "--one-host") {
                one_host = true;
            } else if (!options.contains(word)) {
                goal.duration = std::chrono::seconds(number(word, times));
            } else if (++at < words.size()) {
                *options.at(word) = number(words[at], counts);
            } else {
                throw std::invalid_argument(word + " needs a number");
            }
        }
    }
    Goal goal;
    bool one_host = false;
};

void soak(const Arguments& arguments) {
    std::optional<Network> network;
    try {
        if (!arguments.one_host) network.emplace();
    } catch (const std::exception& error) {
        std::cout << "Skipped: the RoCE link, because " << error.what() << '\n';
    }
    std::cout << "Seed " << arguments.goal.seed << ", " << posts.size() << " workers\n";
    const test::Mapping shared(sizeof(Board), test::Memory::shared_anonymous);
    Board& board = *new (shared.data()) Board{};
    Crew crew(board, network ? &*network : nullptr, !arguments.one_host);
    Supervisor supervisor(board, crew, arguments.goal);
    const Deeds deeds = supervisor.run();
    report(board.tally, deeds, crew.dismiss());
    if (!supervisor.reached_counts()) throw std::runtime_error("the time was up before the counts were reached");
    if (const std::string unused = unused_kind(board.tally, crew); !unused.empty())
        throw std::runtime_error("the run was too short, or the NIC has changed: nothing used " + unused);
    std::cout << "Passed: no byte wrong, no completion lost or doubled, no hang, memory and descriptors flat\n";
}

}  // namespace
}  // namespace anyverbs::soak

int main(int count, char** words) {
    using namespace anyverbs::soak;
    GTEST_FLAG_SET(break_on_failure, true);  // The helpers report an object that cannot be destroyed in this way.
    if (count > 1 && (words[1] == std::string("--help") || words[1] == std::string("-h"))) {
        std::cout << usage;
        return 0;
    }
    if (count > 1 && words[1] == std::string(successor_option)) return live_as_successor({words + 2, words + count});
    try {
        anyverbs::test::become_ordinary_user();
        soak(Arguments({words + 1, words + count}));
        return 0;
    } catch (const std::invalid_argument& error) {
        std::cerr << "soak: " << error.what() << '\n' << usage;
        return 2;
    } catch (const std::exception& error) {
        std::cerr << "soak: FAILED: " << error.what() << '\n';
        return 1;
    }
}
