// How many 64-byte messages arrive in another process each second, as UD sends or as raw frames. Both use one loop,
// whose sender keeps within the receives that are posted, so that nothing is lost.
#include <array>
#include <atomic>
#include <cstring>

#include "anyverbs/anyverbs.hpp"
#include "support.hpp"

namespace anyverbs::bench {
namespace {

constexpr std::size_t length = 64;
constexpr std::size_t slot = 128;
constexpr std::size_t depth = 1024;
constexpr std::size_t batch_size = 32;
constexpr std::size_t messages = 2'000'000;

struct Meeting {
    Address address;
    std::atomic<bool> is_ready;
    alignas(128) std::atomic<std::size_t> received;
};

struct Side {
    explicit Side(std::size_t rules)
        : pair(domain, completions,
               {.transport = rules == 0 ? Transport::ud : Transport::raw_packet,
                .send_depth = depth,
                .receive_depth = depth}),
          memory(MemoryRegion::allocate(domain, std::max(rules, depth) * slot)) {}

    ProtectionDomain domain{Device::open()};
    CompletionQueue completions{domain.device(), {.depth = 2 * depth}};
    QueuePair pair;
    MemoryRegion memory;
};

// UDP from 10.0.0.1 to 10.0.0.2.
void write_frame(std::span<std::byte> frame, const ethernet::Mac& to, std::size_t port) {
    constexpr std::array<std::uint8_t, 28> rest{8,  0, 0x45, 0, 0,  50, 0, 0, 0, 0, 64, 17, 0, 0,
                                                10, 0, 0,    1, 10, 0,  0, 2, 0, 1, 0,  0,  0, 30};
    std::memcpy(frame.data(), to.data(), to.size());
    std::memcpy(&frame[12], rest.data(), rest.size());
    frame[36] = static_cast<std::byte>(port >> 8);
    frame[37] = static_cast<std::byte>(port);
}

std::size_t take(CompletionQueue& queue, std::span<Completion> into) {
    const int count = queue.poll(into);
    require(count >= 0, "poll");
    for (const Completion& completion : into.first(count)) completion.check();
    return count;
}

void receive(Meeting& meeting, std::size_t rules) {
    Side side(rules);
    std::vector<ethernet::Flow> flows;
    for (std::size_t port = 0; port != rules; ++port) {
        flows.emplace_back(side.pair,
                           ethernet::FlowOptions{.match = {.destination_mac = ethernet::mac(side.domain.device()),
                                                           .destination_ip = "10.0.0.2",
                                                           .protocol = ethernet::Protocol::udp,
                                                           .destination_port = static_cast<std::uint16_t>(port)}});
    }
    std::vector<Receive> receives;
    for (std::size_t i = 0; i != depth + batch_size; ++i)
        receives.emplace_back(side.memory.slice(i % depth * slot, slot));
    side.pair.post(std::span(receives).first(depth)).check();
    if (rules == 0) meeting.address = side.pair.address();
    meeting.is_ready = true;
    std::array<Completion, batch_size> done;
    for (std::size_t total = 0, told = 0; total != messages;) {
        const std::size_t count = take(side.completions, done);
        side.pair.post(std::span(receives).subspan(total % depth, count)).check();
        total += count;
        if (total - told >= depth / 8 || total == messages) meeting.received = told = total;
    }
}

// The frames go to each rule in turn.
void send(Meeting& meeting, std::size_t rules) {
    Side side(rules);
    while (!meeting.is_ready) usleep(100);
    const AddressHandle peer = rules == 0 ? AddressHandle(side.domain, meeting.address) : AddressHandle();
    const std::size_t kinds = std::max(rules, depth);
    for (std::size_t i = 0; rules != 0 && i != kinds; ++i)
        write_frame(side.memory.as<std::byte>().subspan(i * slot), ethernet::mac(side.domain.device()), i % rules);
    std::array<Work, batch_size> batch;
    std::array<Completion, batch_size> done;
    const double seconds = seconds_of([&] {
        for (std::size_t sent = 0, finished = 0; meeting.received != messages;) {
            finished += batch_size * take(side.completions, done);
            if (sent == messages || sent + batch_size > std::min<std::size_t>(finished, meeting.received) + depth)
                continue;
            for (Work& work : batch) {
                work = Work::send(side.memory.slice(sent++ % kinds * slot, length)).signaled(&work == &batch.back());
                if (rules == 0) work.to(peer);
            }
            side.pair.post(batch).check();
        }
    });
    report("messages_per_second", messages / seconds);
}

void measure(const std::vector<std::string_view>& words) {
    if (words.size() != 3) throw std::invalid_argument("usage: frames CPU PEER_CPU RULES, where no rules means UD");
    const std::size_t rules = parse_number(words[2], 0, 65'536);
    const Pages<Meeting> meeting(1, MAP_SHARED);
    Children children;
    for (const std::size_t side : {0, 1}) {
        children.start([&, side] {
            pin(parse_number(words[side], 0, CPU_SETSIZE - 1));
            (side == 0 ? send : receive)(meeting[0], rules);
        });
    }
    children.join();
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::measure({argv + 1, argv + argc}); });
}
