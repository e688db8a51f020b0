#include "soak/crew.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <thread>
#include <utility>

#include "soak/model.hpp"
#include "soak/worker.hpp"

namespace anyverbs::soak {
namespace {

std::string path_of(const test::Descriptor& file) { return "/proc/self/fd/" + std::to_string(file.get()); }

}  // namespace

Crew::Crew(Board& board, const Network* network, bool simulates_hosts)
    : board_(board),
      network_(network),
      simulates_hosts_(simulates_hosts),
      counters_(memfd_create("counters", MFD_CLOEXEC)) {
    test::must(prctl(PR_SET_CHILD_SUBREAPER, 1));
    mallopt(M_ARENA_MAX, 1);  // Only the first arena can be trimmed before a worker measures itself.
    random_bytes(0);          // Made once, for all.
}

Crew::~Crew() {
    for (unsigned post = 0; post < posts.size(); ++post) {
        if (pids_.at(post) != 0) ::kill(pids_.at(post), SIGKILL);
    }
}

void Crew::start(unsigned post, std::uint64_t seed) {
    test::must(std::fflush(nullptr));
    const pid_t pid = fork();
    test::must(pid < 0 ? -1 : 0);
    if (pid != 0) {
        pids_.at(post) = pid;
        return;
    }
    pids_ = {};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    settle(posts.at(post), seed);
    work(board_, post, seed);
    std::exit(0);  // Not _exit: the sanitizers give their verdict in exit handlers.
}

// The NIC reads its settings when the first device is opened.
void Crew::settle(const Post& post, std::uint64_t seed) const {
    const char* const fabric = std::getenv("ANYVERBS_FABRIC");
    const std::string island = "-" + std::to_string(static_cast<int>(post.island));
    setenv("ANYVERBS_FABRIC", ((fabric != nullptr ? fabric : "soak") + island).c_str(), 1);
    setenv("ANYVERBS_NIC", "mlx5,efa,generic", 1);
    setenv("ANYVERBS_QUIET", "on", 0);  // Most errors are caused on purpose.
    setenv("ANYVERBS_REORDER", seed % 2 == 0 ? "on" : "off", 1);
    setenv("ANYVERBS_COUNTERS", path_of(counters_).c_str(), 1);
    if (!post.direct_copy) setenv("ANYVERBS_DIRECT_COPY", "off", 1);
    unsetenv("ANYVERBS_NET");
    unsetenv("ANYVERBS_HOST");
    if (!offers(post.island)) return;
    if (post.island == Path::simulated_hosts) setenv("ANYVERBS_HOST", std::to_string(post.host).c_str(), 1);
    if (post.island == Path::roce) {
        network_->enter(post.host);
        setenv("ANYVERBS_NET", Network::interface, 1);
    }
}

void Crew::signal(unsigned post, int number) const { test::must(::kill(pids_.at(post), number)); }

void Crew::kill(unsigned post) {
    signal(post, SIGKILL);
    int status = 0;
    waitpid(std::exchange(pids_.at(post), 0), &status, 0);
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
        violation("worker " + std::to_string(post) + " had ended with wait status " + std::to_string(status));
}

void Crew::exec(unsigned post, const std::function<void()>& meanwhile) {
    board_.leaving.at(post) = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
    meanwhile();
    int status = 0;
    if (!test::happens_within(test::patience(), [&] { return waitpid(pids_.at(post), &status, WNOHANG) > 0; }))
        violation("worker " + std::to_string(post) + " does not get to its exec");
    pids_.at(post) = 0;
    board_.leaving.at(post) = false;
    if (status != 0) violation("worker " + std::to_string(post) + " ended with wait status " + std::to_string(status));
}

void Crew::check() {
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        const std::size_t post = std::ranges::find(pids_, ended) - pids_.begin();
        std::ranges::replace(pids_, ended, 0);
        if (status != 0 || (post != posts.size() && !board_.over.at(post)))
            violation("process " + std::to_string(ended) + " ended with wait status " + std::to_string(status));
    }
}

void Crew::dismiss_all_but_veterans() {
    for (unsigned post = 0; post < posts.size(); ++post) {
        if (posts.at(post).veteran) continue;
        board_.over.at(post) = true;
        if (!test::happens_within(2 * test::patience(), [&] { return check(), pids_.at(post) == 0; }))
            violation("worker " + std::to_string(post) + " hangs on its way out");
    }
}

std::string Crew::dismiss() {
    for (std::atomic<bool>& over : board_.over) over = true;
    const auto all_gone = [this] {
        check();
        siginfo_t child{};
        return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) != 0;
    };
    if (!test::happens_within(2 * test::patience(), all_gone)) violation("a worker hangs on its way out");
    std::ifstream file(path_of(counters_));
    return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace anyverbs::soak
