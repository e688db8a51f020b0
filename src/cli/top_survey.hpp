// Finds the processes of this user that use the software NIC, and asks them how they are doing.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "settings/status_record.hpp"

namespace anyverbs::cli {

// For each second since the last answer.
struct Rates {
    double requests = 0;
    double request_bytes = 0;
    double receives = 0;
    double receive_bytes = 0;
    double served = 0;
    double served_bytes = 0;
};

// Each text here is as another process gave it: escape it.
struct QueuePairView {
    settings::QueuePairStatus status;
    std::string device;
    std::string type;
    std::string state;
    std::string peer_host;  // A simulated host's name, or an address. Empty on the process's own host.
    pid_t peer_pid = 0;     // Zero if unknown.
    Rates rates;
};

enum class Condition : std::uint8_t { running, stopped, no_answer, other_version };
const char* name_of(Condition condition);

struct ProcessView {
    std::string fabric;
    std::optional<std::uint8_t> host;  // A simulated one.
    std::uint32_t node = 0;
    pid_t pid = 0;  // Zero if it is outside our PID namespace.
    std::string program;
    Condition condition = Condition::no_answer;  // The rest is empty unless it is running.
    settings::ProcessStatus status{};
    Rates rates;
    std::vector<QueuePairView> queue_pairs;  // By number.

    // Empty unless it is on a simulated host.
    [[nodiscard]] std::string host_name() const;
};

// A fabric, a simulated host and a node.
using ProcessName = std::tuple<std::string, std::optional<std::uint8_t>, std::uint32_t>;

class Survey {
public:
    // Of a fabric with all its simulated hosts, or of every fabric if the name is empty.
    explicit Survey(std::string fabric);
    ~Survey();

    // Waits up to a second for the answers, but not for a process that gave none last time.
    void refresh();

    [[nodiscard]] const std::string& fabric() const { return fabric_; }
    [[nodiscard]] const std::vector<ProcessView>& processes() const { return processes_; }

private:
    class Question;

    void ask_all();
    void await_answers();

    std::string fabric_;
    std::map<ProcessName, std::unique_ptr<Question>> questions_;
    std::vector<ProcessView> processes_;  // By name.
};

}  // namespace anyverbs::cli
