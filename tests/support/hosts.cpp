#include "support/hosts.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>

#include <array>
#include <cstdlib>
#include <sstream>
#include <tuple>
#include <utility>

#include "support/processes.hpp"

namespace anyverbs::test {
namespace {

struct Place {
    std::string network;
    std::string address;
};

struct Hosts {
    Place own;
    Place other;
};

Hosts& hosts() {
    static Hosts known = [] {
        Hosts read;
        if (const char* text = std::getenv("TEST_HOSTS")) {  // NOLINT(concurrency-mt-unsafe)
            std::istringstream words(text);
            if (!(words >> read.own.network >> read.own.address >> read.other.network >> read.other.address)) {
                give_up("TEST_HOSTS needs four words; see tests/support/hosts.hpp");
            }
        }
        return read;
    }();
    return known;
}

}  // namespace

bool has_two_hosts() { return !hosts().other.network.empty(); }
bool has_simulated_hosts() { return hosts().other.network.starts_with("host"); }
const std::string& own_address() { return hosts().own.address; }
const std::string& other_address() { return hosts().other.address; }

void move_to_other_host() {
    if (has_simulated_hosts()) {
        must(setenv("ANYVERBS_HOST", hosts().other.network.c_str(), 1));  // NOLINT(concurrency-mt-unsafe)
    } else {
        const Descriptor network(open(hosts().other.network.c_str(), O_RDONLY | O_CLOEXEC));
        must(setns(network.get(), CLONE_NEWNET));
    }
    std::swap(hosts().own, hosts().other);
}

void administer(const std::string& command) {
    must(std::system(command.c_str()));  // NOLINT(cert-env33-c,concurrency-mt-unsafe)
}

FormerNeighbour::FormerNeighbour(const ibv_gid& host) {
    const bool ipv4 = host.global.subnet_prefix == 0;
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(ipv4 ? AF_INET : AF_INET6, &host.raw[ipv4 ? 12 : 0], text.data(), text.size());
    entry_ = std::string(text.data()) + " dev $ANYVERBS_NET";
    administer("ip neighbour replace " + entry_ + " lladdr 02:00:00:00:00:01");
}

FormerNeighbour::~FormerNeighbour() {
    std::ignore = std::system(("ip neighbour delete " + entry_).c_str());  // NOLINT(cert-env33-c,concurrency-mt-unsafe)
}

}  // namespace anyverbs::test
