#include "cli/top_survey.hpp"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstring>
#include <fstream>
#include <set>
#include <system_error>

#include "cli/sockets.hpp"
#include "settings/settings.hpp"

namespace anyverbs::cli {
namespace {

using settings::ProcessStatus;
using settings::QueuePairStatus;
using settings::TrafficStatus;

constexpr std::chrono::seconds patience{1};
constexpr std::size_t most_queue_pairs = 1 << 16;  // Beyond what any process can have.

std::set<ProcessName> list_sockets() {
    std::ifstream listing("/proc/net/unix");
    if (!listing) throw std::system_error(errno, std::generic_category(), "top needs to read /proc/net/unix");
    const std::string prefix = " @" + socket_prefix();
    const std::string folder = "/" + std::string(settings::status_folder);
    std::set<ProcessName> names;
    for (std::string line; std::getline(listing, line);) {
        const std::size_t start = line.find(prefix);
        if (start == std::string::npos) continue;
        line.erase(0, start + prefix.size());
        const std::size_t end = line.find(folder);
        std::uint32_t node = 0;
        if (end == std::string::npos ||
            std::from_chars(&line[end + folder.size()], &line[line.size()], node).ec != std::errc{})
            continue;
        line.resize(end);
        const std::size_t at = std::min(line.find('@'), end);
        const auto host = at != end ? settings::host_named(line.substr(at + 1)) : std::nullopt;
        if (at <= settings::max_fabric_length && (at == end || host)) names.emplace(line.substr(0, at), host, node);
    }
    return names;
}

template <std::size_t Size>
std::string text_in(const std::array<char, Size>& field) {
    return {field.data(), strnlen(field.data(), Size)};
}

std::string address_in(const std::array<std::uint8_t, 16>& gid) {
    in6_addr address{};
    std::memcpy(&address, gid.data(), gid.size());
    if (IN6_IS_ADDR_UNSPECIFIED(&address)) return "";
    std::array<char, INET6_ADDRSTRLEN> text{};
    const bool ipv4 = IN6_IS_ADDR_V4MAPPED(&address);
    return inet_ntop(ipv4 ? AF_INET : AF_INET6, &gid[ipv4 ? 12 : 0], text.data(), text.size());
}

// False if the file is not what its format promises.
bool read_snapshot(const OpenFile& file, ProcessView& process) {
    struct stat about {};
    if (fstat(file.number, &about) != 0 || std::cmp_less(about.st_size, sizeof(ProcessStatus))) return false;
    const std::size_t length = about.st_size - sizeof(ProcessStatus);
    if (length % sizeof(QueuePairStatus) != 0 || length / sizeof(QueuePairStatus) > most_queue_pairs) return false;
    ProcessStatus status{};
    std::vector<QueuePairStatus> pairs(length / sizeof(QueuePairStatus));
    if (pread(file.number, &status, sizeof status, 0) != sizeof status ||
        std::cmp_not_equal(pread(file.number, pairs.data(), length, sizeof status), length))
        return false;
    process.status = status;
    process.program = text_in(status.program);
    std::ranges::sort(pairs, {}, &QueuePairStatus::number);
    for (const QueuePairStatus& pair : pairs) {
        process.queue_pairs.push_back({pair, text_in(pair.device), text_in(pair.type), text_in(pair.state),
                                       pair.peer_simulated_host != 0 ? settings::host_name(pair.peer_simulated_host - 1)
                                                                     : address_in(pair.peer_host)});
    }
    return true;
}

// The kernel's line reads "PID (NAME) STATE ...", and the name may hold anything.
void ask_kernel(ProcessView& process) {
    std::string line;
    std::getline(std::ifstream("/proc/" + std::to_string(process.pid) + "/stat"), line, '\0');
    const std::size_t start = line.find('(');
    const std::size_t end = line.rfind(") ");
    if (end == std::string::npos || start > end) return;
    process.program = line.substr(start + 1, end - start - 1);
    if (process.condition == Condition::no_answer && (line[end + 2] == 'T' || line[end + 2] == 't'))
        process.condition = Condition::stopped;
}

// A count that has fallen belongs to a new queue pair with an old number.
Rates rates_between(const TrafficStatus& before, const TrafficStatus& after, double seconds) {
    const auto rate = [&](std::uint64_t TrafficStatus::*count) {
        return static_cast<double>(after.*count - (after.*count >= before.*count ? before.*count : 0)) / seconds;
    };
    return {rate(&TrafficStatus::requests), rate(&TrafficStatus::request_bytes),
            rate(&TrafficStatus::receives), rate(&TrafficStatus::receive_bytes),
            rate(&TrafficStatus::served),   rate(&TrafficStatus::served_bytes)};
}

void add_rates(const ProcessView& before, ProcessView& after) {
    if (before.pid != after.pid || before.condition != Condition::running ||
        after.status.time_ns <= before.status.time_ns)
        return;
    const double seconds = static_cast<double>(after.status.time_ns - before.status.time_ns) / 1e9;
    after.rates = rates_between(before.status.traffic, after.status.traffic, seconds);
    auto earlier = before.queue_pairs.begin();
    for (QueuePairView& pair : after.queue_pairs) {
        while (earlier != before.queue_pairs.end() && earlier->status.number < pair.status.number) ++earlier;
        const bool was_there = earlier != before.queue_pairs.end() && earlier->status.number == pair.status.number;
        pair.rates = rates_between(was_there ? earlier->status.traffic : TrafficStatus{}, pair.status.traffic, seconds);
    }
}

const ProcessView* find_process(const std::vector<ProcessView>& sorted, const ProcessName& name) {
    const auto name_in = [](const ProcessView& process) {
        return ProcessName(process.fabric, process.host, process.node);
    };
    const auto found = std::ranges::lower_bound(sorted, name, std::less{}, name_in);
    return found != sorted.end() && name_in(*found) == name ? &*found : nullptr;
}

}  // namespace

std::string ProcessView::host_name() const { return host ? settings::host_name(*host) : ""; }

const char* name_of(Condition condition) {
    constexpr std::array names{"running", "stopped", "no answer", "other version"};
    return names[static_cast<std::size_t>(condition)];
}

// One that gets no answer stays open, so that a stopped process does not wake to thousands of them.
class Survey::Question {
public:
    enum class Stage : std::uint8_t { asked, overdue, answered, gone };

    explicit Question(const ProcessName& name) : socket(open_socket()) {
        std::tie(process.fabric, process.host, process.node) = name;
        const std::string site = settings::Settings{.fabric = process.fabric}.site_of(process.host);
        if (!connect_to(socket, site + "/" + std::string(settings::status_folder) + std::to_string(process.node))) {
            stage = errno == EAGAIN ? Stage::answered : Stage::gone;  // Its backlog is full, or it has gone.
        } else if (const auto owner = own_peer(socket)) {
            process.pid = owner->pid;
        } else {
            stage = Stage::gone;
        }
    }

    void receive() {
        std::uint64_t format = 0;
        OpenFile file;
        const ssize_t length = receive_with_file(socket, &format, sizeof format, file);
        if (length < 0 && errno == EAGAIN) return;
        stage = length < 0 ? Stage::gone : Stage::answered;
        if (length <= 0) return;
        const bool understood = format == settings::status_format && read_snapshot(file, process);
        process.condition = understood ? Condition::running : Condition::other_version;
    }

    ProcessView process;
    Stage stage = Stage::asked;
    const OpenFile socket;
};

Survey::Survey(std::string fabric) : fabric_(std::move(fabric)) { raise_file_limit(); }

Survey::~Survey() = default;

void Survey::refresh() {
    ask_all();
    await_answers();
    std::vector<ProcessView> found;
    for (const auto& [name, question] : questions_) {
        if (question->stage == Question::Stage::gone) continue;
        if (question->stage == Question::Stage::asked) question->stage = Question::Stage::overdue;
        ProcessView& process = found.emplace_back(question->process);
        if (process.condition != Condition::running) {
            ask_kernel(process);
        } else if (const ProcessView* before = find_process(processes_, name)) {
            add_rates(*before, process);
        }
    }
    std::erase_if(questions_, [](const auto& entry) { return entry.second->stage != Question::Stage::overdue; });
    for (ProcessView& process : found) {
        for (QueuePairView& pair : process.queue_pairs) {
            const int other_host = pair.status.peer_simulated_host;
            const auto host = other_host != 0 ? std::optional<std::uint8_t>(other_host - 1) : process.host;
            if (const ProcessView* peer = find_process(found, {process.fabric, host, pair.status.peer_node}))
                pair.peer_pid = peer->pid;
        }
    }
    processes_ = std::move(found);
}

void Survey::ask_all() {
    for (const ProcessName& name : list_sockets()) {
        if ((fabric_.empty() || std::get<std::string>(name) == fabric_) && !questions_.contains(name))
            questions_[name] = std::make_unique<Question>(name);
    }
}

void Survey::await_answers() {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point deadline = Clock::now() + patience;
    for (std::vector<pollfd> awaited;; awaited.clear()) {
        for (const auto& [name, question] : questions_) {
            if (question->stage <= Question::Stage::overdue) question->receive();
            if (question->stage == Question::Stage::asked) awaited.push_back({question->socket.number, POLLIN, 0});
        }
        const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
        if (awaited.empty() || left <= 0) return;
        poll(awaited.data(), awaited.size(), static_cast<int>(left));
    }
}

}  // namespace anyverbs::cli
