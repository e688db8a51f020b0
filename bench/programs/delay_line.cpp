// A long cable, for kernels without netem: two TAP interfaces, each of which gives the other's frames a while later.
// Bursts cross it whole, as they cross a veth. It runs until its input closes.
// Usage: delay-line INTERFACE INTERFACE MICROSECONDS
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <array>
#include <deque>

#include "support.hpp"

namespace anyverbs::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t longest_frame = 66'000;
constexpr unsigned udp_segmentation = 0x20 | 0x40;  // TUN_F_USO4 and TUN_F_USO6, from Linux 6.2.

int open_tap(std::string_view name) {
    const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    ifreq request{};
    name.copy(&request.ifr_name[0], IFNAMSIZ - 1);
    request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
    require(tap >= 0 && ioctl(tap, TUNSETIFF, &request) == 0, "making a TAP interface");
    require(ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | udp_segmentation) == 0, "TUNSETOFFLOAD");
    return tap;
}

void relay(const std::vector<std::string_view>& words) {
    if (words.size() != 3) throw std::invalid_argument("usage: delay-line INTERFACE INTERFACE MICROSECONDS");
    const std::chrono::microseconds delay(parse_number(words[2], 0, 10'000'000));
    std::array<pollfd, 3> inputs{{{open_tap(words[0]), POLLIN}, {open_tap(words[1]), POLLIN}, {STDIN_FILENO, POLLIN}}};
    std::puts("ready");
    std::fflush(stdout);

    struct Frame {
        Clock::time_point due;
        int to;
        std::vector<char> bytes;
    };
    std::deque<Frame> frames;
    std::vector<char> buffer(longest_frame);
    while (inputs[2].revents == 0) {
        for (std::size_t side = 0; side < 2; ++side) {
            for (ssize_t size = 0; (size = read(inputs.at(side).fd, buffer.data(), buffer.size())) > 0;)
                frames.push_back({Clock::now() + delay, inputs.at(1 - side).fd, {buffer.data(), buffer.data() + size}});
        }
        for (; !frames.empty() && frames.front().due <= Clock::now(); frames.pop_front()) {
            const Frame& frame = frames.front();
            // An interface that is not up yet refuses.
            require(write(frame.to, frame.bytes.data(), frame.bytes.size()) > 0 || errno == EIO, "write");
        }
        const auto wait = std::max(frames.empty() ? std::chrono::seconds(1) : frames.front().due - Clock::now(), {});
        const timespec timeout{wait.count() / 1'000'000'000, wait.count() % 1'000'000'000};
        require(ppoll(inputs.data(), inputs.size(), &timeout, nullptr) >= 0, "ppoll");
    }
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::relay({argv + 1, argv + argc}); });
}
