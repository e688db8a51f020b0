// `anyverbs top`.
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "cli/commands.hpp"
#include "cli/top_formats.hpp"
#include "cli/top_terminal.hpp"

namespace anyverbs::cli {
namespace {

constexpr std::chrono::milliseconds first_interval{200};  // A rate needs two answers.
constexpr std::chrono::seconds interval{1};

void print_lines(const std::string& text) {
    if (std::puts(text.c_str()) < 0 || std::fflush(stdout) != 0)
        throw std::system_error(errno, std::generic_category(), "top cannot write its output");
}

void show_in_terminal(Survey& survey) {
    Terminal terminal;
    for (;; survey.refresh()) {
        const auto deadline = std::chrono::steady_clock::now() + interval;
        for (auto event = Terminal::Event::redraw; event != Terminal::Event::deadline;) {
            terminal.draw(as_tables(survey, terminal.window()));
            if ((event = terminal.wait_until(deadline)) == Terminal::Event::quit) return;
        }
    }
}

}  // namespace

int top(const std::string& fabric, bool json, bool once) {
    Survey survey(fabric);
    survey.refresh();
    if (!survey.processes().empty()) {
        std::this_thread::sleep_for(first_interval);
        survey.refresh();
    }
    if (json) {
        print_lines(as_json(survey));
    } else if (once) {
        print_lines(as_tables(survey, {}));
    } else if (Terminal::is_present()) {
        show_in_terminal(survey);
    } else {
        for (;; survey.refresh()) {
            print_lines(as_tables(survey, {}) + '\n');
            std::this_thread::sleep_for(interval);
        }
    }
    return EXIT_SUCCESS;
}

}  // namespace anyverbs::cli
