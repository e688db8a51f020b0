#include "kit/machine.hpp"

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

namespace anyverbs::kit {
namespace {

namespace fs = std::filesystem;

std::string first_line(const fs::path& file) {
    std::string line;
    std::getline(std::ifstream(file), line);
    return line;
}

Card read_card(const fs::path& folder) {
    std::error_code absent;
    const std::string driver = fs::read_symlink(folder / "device/driver", absent).filename();
    const std::string link = first_line(folder / "ports/1/link_layer");
    const std::string state = first_line(folder / "ports/1/state");
    Card card{.name = folder.filename(),
              .profile = "generic",
              .link = link == "Ethernet" ? "ethernet" : "infiniband",
              .description = fmt::format("link {}, port state {}", link, state),
              .is_active = state.ends_with("ACTIVE")};
    if (driver.starts_with("mlx5")) card.profile = "mlx5";
    if (driver == "efa") card.profile = "efa";
    if (!driver.empty()) card.description += ", driver " + driver;
    for (const auto& [label, file] : {std::pair("PCI id", "device/device"), std::pair("firmware", "fw_ver")}) {
        if (const std::string value = first_line(folder / file); !value.empty())
            card.description += fmt::format(", {} {}", label, value);
    }
    return card;
}

}  // namespace

std::vector<Card> find_cards() {
    std::vector<Card> cards;
    std::error_code absent;
    for (const fs::path& folder : fs::directory_iterator("/sys/class/infiniband", absent))
        cards.push_back(read_card(folder));
    std::ranges::sort(cards, {}, &Card::name);
    return cards;
}

std::string describe_machine() {
    utsname names{};
    uname(&names);
    rlimit locked{};
    getrlimit(RLIMIT_MEMLOCK, &locked);
    return fmt::format("Linux {} on {}, {} cores, locked memory {}", names.release, names.machine,
                       std::thread::hardware_concurrency(),
                       locked.rlim_cur == RLIM_INFINITY ? "unlimited" : fmt::format("{} KiB", locked.rlim_cur / 1024));
}

void raise_limits() {
    const rlimit unlimited{RLIM_INFINITY, RLIM_INFINITY};
    setrlimit(RLIMIT_MEMLOCK, &unlimited);
    for (const auto resource : {RLIMIT_MEMLOCK, RLIMIT_NOFILE}) {
        rlimit limit{};
        getrlimit(resource, &limit);
        limit.rlim_cur = limit.rlim_max;
        setrlimit(resource, &limit);
    }
}

}  // namespace anyverbs::kit
