#include "soak/network.hpp"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace anyverbs::soak {
namespace {

void require(bool done, const char* what) {
    if (!done) throw std::system_error(errno, std::generic_category(), what);
}

bool put(const char* path, const std::string& text) { return !(std::ofstream(path) << text << std::flush).fail(); }

bool administer(const std::string& script) {
    return std::system(("PATH=/usr/sbin:/usr/bin:/sbin:/bin; set -e; " + script).c_str()) == 0;
}

}  // namespace

Network::Network() {
    // The NIC is loaded already, and a sanitized one could not be loaded into a shell.
    unsetenv("LD_PRELOAD");
    if (!administer("command -v ip >/dev/null")) throw std::runtime_error("`ip` is missing: install iproute2");
    // A system may allow the namespace and then refuse the rest, and there is no way back out of it.
    if (!administer("unshare --map-root-user --net ip link add eth0 type veth peer eth1 2>/dev/null"))
        throw std::runtime_error("this user may not create a network namespace with a veth");

    const std::string user = "0 " + std::to_string(geteuid()) + " 1";
    const std::string group = "0 " + std::to_string(getegid()) + " 1";
    require(unshare(CLONE_NEWUSER) == 0, "create a user namespace");
    require(put("/proc/self/setgroups", "deny") && put("/proc/self/uid_map", user) && put("/proc/self/gid_map", group),
            "map the user");
    for (test::Descriptor& host : hosts_) {
        require(unshare(CLONE_NEWNET) == 0, "create a network namespace");
        host = test::Descriptor(open("/proc/self/ns/net", O_RDONLY));  // `ip` inherits it.
    }
    const std::string link = std::string("link=") + interface + "; ";
    bool done = administer(link + "ip link add $link type veth peer $link netns /proc/self/fd/" +
                           std::to_string(hosts_[0].get()));
    const std::string bring_up =
        link +
        "ip link set lo up; ip link set $link mtu 9000 addrgenmode none; ip link set $link up; "
        "ip address add dev $link ";
    for (const unsigned host : {0U, 1U}) {
        enter(host);
        done = done && administer(bring_up + (host == 0 ? "192.0.2.1/24" : "192.0.2.2/24"));
    }
    const auto is_up = [&] { return administer(link + "ip link show $link | grep -q 'state UP'"); };
    for (const unsigned host : {0U, 1U}) {
        enter(host);
        done = done && test::happens_within(test::patience(), is_up);
    }
    if (!done) throw std::runtime_error("the veth did not come up");
}

void Network::enter(unsigned host) const { require(setns(hosts_.at(host).get(), CLONE_NEWNET) == 0, "enter a host"); }

}  // namespace anyverbs::soak
