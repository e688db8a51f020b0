#include "support/hosts.hpp"

#include <fcntl.h>
#include <sched.h>

#include <cstdlib>
#include <sstream>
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
const std::string& own_address() { return hosts().own.address; }
const std::string& other_address() { return hosts().other.address; }

void move_to_other_host() {
    const Descriptor network(open(hosts().other.network.c_str(), O_RDONLY | O_CLOEXEC));
    must(setns(network.get(), CLONE_NEWNET));
    std::swap(hosts().own, hosts().other);
}

}  // namespace anyverbs::test
