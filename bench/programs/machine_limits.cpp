// What two processes can do on this machine with no RDMA stack in between.
#include <sched.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>

#include "support.hpp"

namespace anyverbs::bench {
namespace {

constexpr const char* usage =
    "usage: machine-limits cycle-rate\n"
    "       machine-limits one-line|two-lines|unix-socket CPU PEER_CPU ITERATIONS\n"
    "       machine-limits memcpy|process-vm CPU PEER_CPU ITERATIONS BYTES";

struct Run {
    std::size_t cpu;
    std::size_t peer_cpu;
    std::size_t iterations;
};

// The counter that perftest reads.
std::uint64_t cycles() {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    std::uint64_t value = 0;
    asm volatile("isb; mrs %0, cntvct_el0" : "=r"(value));
    return value;
#else
    throw std::runtime_error("the cycle counter is known only on x86-64 and AArch64");
#endif
}

double cycles_per_ns() {
    std::uint64_t elapsed = 0;
    const double seconds = seconds_of([&] {
        const std::uint64_t start = cycles();
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        elapsed = cycles() - start;
    });
    return static_cast<double>(elapsed) / (seconds * 1e9);
}

// A page apart, so that no prefetcher couples two of them.
struct alignas(4096) Line {
    std::atomic<std::size_t> turn;

    // Relaxed on both sides: the value is the whole message.
    void give(std::size_t value) { turn.store(value, std::memory_order_relaxed); }
    void await(std::size_t value) const {
        while (turn.load(std::memory_order_relaxed) != value) {
        }
    }
};

// One direction of a socket pair. The reader sleeps until its message comes.
struct Socket {
    int from;
    int to;

    void give(std::size_t value) const { require(write(from, &value, sizeof value) == sizeof value, "write"); }
    void await(std::size_t value) const { require(read(to, &value, sizeof value) == sizeof value, "read"); }
};

// Half of the median round trip, timed one by one as perftest does.
template <typename Medium>
double ping_pong_cycles(const Run& run, Medium& ping, Medium& pong) {
    Children peer;
    pin(run.peer_cpu);  // Inherited, so the child cannot fail and leave us spinning.
    peer.start([&] {
        for (std::size_t i = 0; i < run.iterations; ++i) {
            ping.await(2 * i + 1);
            pong.give(2 * i + 2);
        }
    });
    pin(run.cpu);
    std::vector<double> one_way(run.iterations);
    std::uint64_t before = cycles();
    for (std::size_t i = 0; i < run.iterations; ++i) {
        ping.give(2 * i + 1);
        pong.await(2 * i + 2);
        const std::uint64_t now = cycles();
        one_way[i] = static_cast<double>(now - before) / 2;
        before = now;
    }
    peer.join();
    return median(std::move(one_way));
}

double cache_line_cycles(const Run& run, std::size_t line_count) {
    const Pages<Line> lines(line_count, MAP_SHARED);
    return ping_pong_cycles(run, lines[0], lines[line_count - 1]);
}

double unix_socket_cycles(const Run& run) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "socketpair");
    const Socket ping{.from = ends[0], .to = ends[1]};
    const Socket pong{.from = ends[1], .to = ends[0]};
    return ping_pong_cycles(run, ping, pong);
}

template <typename Copy>
double bytes_per_second(const Run& run, std::size_t bytes, const Copy& copy) {
    pin(run.cpu);
    copy();
    const double seconds = seconds_of([&] {
        for (std::size_t i = 0; i < run.iterations; ++i) copy();
    });
    return static_cast<double>(bytes * run.iterations) / seconds;
}

double memcpy_rate(const Run& run, std::size_t bytes) {
    const Pages<char> source(bytes, MAP_SHARED);
    const Pages<char> target(bytes, MAP_SHARED);
    std::memset(source.data(), 1, bytes);
    return bytes_per_second(run, bytes, [&] {
        std::memcpy(target.data(), source.data(), bytes);
        asm volatile("" : : "r"(target.data()) : "memory");  // Keeps the compiler from merging the copies.
    });
}

double process_vm_rate(const Run& run, std::size_t bytes) {
    const Pages<char> buffer(bytes, MAP_PRIVATE);
    Children peer;
    pin(run.peer_cpu);
    const pid_t target = peer.start([] { pause(); });
    std::memset(buffer.data(), 1, bytes);  // Parts our pages from the child's.
    const iovec range{.iov_base = buffer.data(), .iov_len = bytes};
    return bytes_per_second(run, bytes, [&] {
        require(process_vm_writev(target, &range, 1, &range, 1, 0) == static_cast<ssize_t>(bytes), "process_vm_writev");
    });
}

void measure(const std::vector<std::string_view>& words) {
    if (words.size() == 1 && words[0] == "cycle-rate") {
        report("cycles_per_ns", cycles_per_ns());
        return;
    }
    if (words.size() < 4) throw std::invalid_argument(usage);
    const Run run{.cpu = parse_number(words[1], 0, CPU_SETSIZE - 1),
                  .peer_cpu = parse_number(words[2], 0, CPU_SETSIZE - 1),
                  .iterations = parse_number(words[3], 1, 100'000'000)};
    if (run.cpu == run.peer_cpu) throw std::invalid_argument("CPU and PEER_CPU must differ");
    if (words.size() == 4 && (words[0] == "one-line" || words[0] == "two-lines")) {
        report("cycles", cache_line_cycles(run, words[0] == "one-line" ? 1 : 2));
    } else if (words.size() == 4 && words[0] == "unix-socket") {
        report("cycles", unix_socket_cycles(run));
    } else if (words.size() == 5 && (words[0] == "memcpy" || words[0] == "process-vm")) {
        const std::size_t bytes = parse_number(words[4], 1, std::size_t{1} << 30U);
        report("bytes_per_second", words[0] == "memcpy" ? memcpy_rate(run, bytes) : process_vm_rate(run, bytes));
    } else {
        throw std::invalid_argument(usage);
    }
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::measure({argv + 1, argv + argc}); });
}
