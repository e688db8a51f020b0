// The kit's one command: it tests the machine's GPU and RDMA devices beside the software NIC, and writes a report.
#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <fstream>

#include "kit/report.hpp"
#include "kit/trial.hpp"

namespace anyverbs::kit {
namespace {

namespace fs = std::filesystem;

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs yet.

// The programs name their loader by a path from the kit's folder, and take all libraries but the GPU's from there.
void enter_kit() {
    const fs::path home = fs::read_symlink("/proc/self/exe").parent_path();
    std::string drivers;
    if (!std::getline(std::ifstream(home / "system/drivers"), drivers))
        throw std::runtime_error(fmt::format("{} is not a whole kit. Unpack all of the archive", home.string()));
    fs::current_path(home);
    std::vector<std::string> settings{"LD_PRELOAD"};
    for (char** variable = environ; *variable != nullptr; ++variable) {
        const std::string_view text = *variable;
        if (text.starts_with("ANYVERBS_")) settings.emplace_back(text.substr(0, text.find('=')));
    }
    for (const std::string& name : settings) unsetenv(name.c_str());
    const char* inherited = std::getenv("LD_LIBRARY_PATH");
    setenv("LD_LIBRARY_PATH", fmt::format("lib:system:{}", inherited != nullptr ? inherited : "").c_str(), 1);
    setenv("RDMAV_DRIVERS", drivers.c_str(), 1);
}

// NOLINTEND(concurrency-mt-unsafe)

int test_machine(const fs::path& path, double minutes) {
    const auto deadline = Clock::now() + std::chrono::seconds(std::lround(minutes * 60));
    const auto check = [&](const std::ofstream& file) {
        if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
    };
    check(std::ofstream(path, std::ios::app));
    enter_kit();
    raise_limits();
    catch_interruptions();

    const Exit probe = run({{"tests/gpu-writes", "--name"}, {}}, Clock::now() + std::chrono::seconds(60));
    const std::string answer = probe.output.substr(0, probe.output.find('\n'));
    const std::vector<Card> cards = find_cards();
    Plan plan = make_plan(cards, probe.succeeded());
    carry_out(plan, deadline);

    const Report report = make_report(cards, probe.succeeded() ? answer : "none (" + answer + ")", plan);
    fmt::print("\n{}", report.summary);
    std::ofstream file(path);
    file << report.text << std::flush;
    check(file);
    fmt::print("The report is in {}.\n", path.string());
    return report.is_clean ? 0 : 1;
}

}  // namespace
}  // namespace anyverbs::kit

int main(int argc, char** argv) try {
    CLI::App app(
        "Tests this machine's GPU and RDMA devices beside the software NIC of anyverbs, and reports what differs.\n"
        "Use a machine that is otherwise idle: some tests use up a device's objects, or give it bad requests.\n"
        "The exit status is 0 if everything passed, 1 if not, and 2 if the kit could not run.");
    std::string path = "anyverbs-report.txt";
    double minutes = 9.5;
    app.add_option("--report", path, "The file to write")->type_name("FILE")->capture_default_str();
    app.add_option("--minutes", minutes, "Stop after so long, and report what has run")
        ->check(CLI::Range(0.1, 1440.0))
        ->capture_default_str();
    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? 0 : 2;
    }
    return anyverbs::kit::test_machine(std::filesystem::absolute(path), minutes);
} catch (const std::exception& error) {
    std::fprintf(stderr, "anyverbs-kit: %s\n", error.what());
    return 2;
}
