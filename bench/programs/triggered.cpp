// Triggered communication beside the same lists run by the CPU in stream functions. Built by nvcc, it uses a CUDA
// stream and real kernels; otherwise a host stream.
#include "anyverbs/triggered.hpp"

#include <atomic>
#include <map>

#include "anyverbs/backend.hpp"
#include "support.hpp"

namespace anyverbs::bench {
namespace {

using triggered::Condition;
using triggered::List;

constexpr const char* usage =
    "usage: triggered ping-pong|loopback|poll|prepare [NAME=NUMBER...]\n"
    "  iterations=1000  size=1024  batch=20  compute=131072 (bytes that each kernel works through)\n"
    "  cpu_driven=0  rc=0 (else UD)  gpu_flags=0 (through gdrcopy)  flush=0  fence=0";
constexpr std::chrono::seconds patience{60};

struct Settings {
    explicit Settings(std::span<char*> arguments) {
        const std::map<std::string_view, std::size_t*> names{{"iterations", &iterations},
                                                             {"size", &size},
                                                             {"batch", &batch},
                                                             {"compute", &compute},
                                                             {"cpu_driven", &cpu_driven},
                                                             {"rc", &rc},
                                                             {"gpu_flags", &gpu_flags},
                                                             {"flush", &flush},
                                                             {"fence", &fence}};
        for (const std::string_view argument : arguments) {
            const std::size_t equals = argument.find('=');
            const auto found = names.find(argument.substr(0, equals));
            if (equals == argument.npos || found == names.end()) throw std::invalid_argument(usage);
            *found->second = parse_number(argument.substr(equals + 1), 0, 1U << 30);
        }
        if (iterations == 0 || batch == 0 || size == 0) throw std::invalid_argument(usage);
    }
    [[nodiscard]] triggered::Placement placement() const {
        return gpu_flags != 0 ? triggered::Placement::gpu : triggered::Placement::host;
    }

    std::size_t iterations = 1000, size = 1024, batch = 20, compute = 128 << 10;
    std::size_t cpu_driven = 0, rc = 0, gpu_flags = 0, flush = 0, fence = 0;
};

// Checks message `heard`, computes, and makes message `made`. Message 0 is the zeroed buffer.
struct Kernel {
    ANYVERBS_ANYWHERE static std::uint8_t byte_of(std::uint32_t message, std::size_t at) {
        return static_cast<std::uint8_t>((message >> (at % 4 * 8)) + message * at);
    }
    ANYVERBS_ANYWHERE void run(std::size_t thread, std::size_t threads) const {
        for (std::size_t at = thread; at < size; at += threads) {
            if (in[at] != byte_of(heard, at)) *wrong = 1;
            out[at] = byte_of(made, at);
        }
        for (std::size_t at = thread; at < values; at += threads) scratch[at] = scratch[at] / 2 + 1;
    }

    std::uint32_t* wrong;
    float* scratch;
    const std::uint8_t* in;
    std::uint8_t* out;
    std::size_t size;
    std::size_t values;
    std::uint32_t heard;
    std::uint32_t made;
};

#ifdef __CUDACC__
__global__ void run_kernel(Kernel kernel) { kernel.run(threadIdx.x, blockDim.x); }

triggered::Stream make_stream() { return triggered::Stream::cuda(); }

void launch(triggered::Stream& stream, const Kernel& kernel) {
    run_kernel<<<1, 256, 0, static_cast<cudaStream_t>(stream.cuda_handle())>>>(kernel);
    // A kernel that never ran would find no wrong byte.
    if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}
#else
triggered::Stream make_stream() { return triggered::Stream::host(); }

void launch(triggered::Stream& stream, const Kernel& kernel) {
    stream.launch([kernel] { kernel.run(0, 1); });
}
#endif

// Hardware if there is some.
Device open_mlx5() {
    for (const DeviceInfo& device : devices()) {
        if (device.name.starts_with("mlx5")) return Device::open(device.name);
    }
    use(Backend::mlx5);
    return Device::open();
}

struct Offer {
    Address address;
    std::atomic<int> stage;
};

enum class Role { client, server, loopback };

class Player {
public:
    Player(const Settings& settings, Role role, Offer& own, const Offer& other)
        : settings_(settings), role_(role), own_(own), other_(other) {
        for (std::size_t i = 0; i < 2 * settings.batch; ++i) post_receive();
        own.address = pair_.address();
        meet();
        if (settings.rc != 0) {
            pair_.connect(other.address);
        } else {
            route_ = AddressHandle(domain_, other.address);
            send_.to(route_);
        }
        meet();
    }

    void play() {
        auto* start = static_cast<std::uint8_t*>(stream_.address_of(buffers_));
        auto* state = static_cast<std::uint32_t*>(stream_.address_of(state_));
        kernel_ = {state,
                   reinterpret_cast<float*>(state + 1),
                   start + settings_.size + header_,
                   start,
                   settings_.size,
                   settings_.compute / 4};
        const double seconds = seconds_of([&] {
            for (std::size_t done = 0; done < settings_.iterations; done += settings_.batch) {
                for (std::size_t n = done; n < std::min(done + settings_.batch, settings_.iterations); ++n) add_trip(n);
                stream_.synchronize(patience);
                sends_.retire();
                for (std::size_t taken = receives_.retire(); taken != 0; --taken) post_receive();
            }
        });
        if (role_ != Role::server) add_kernel(settings_.iterations);  // For the last reply.
        stream_.synchronize(patience);
        if (state_.load(0) != 0) throw std::runtime_error("a message had the wrong bytes");
        meet();
        if (role_ == Role::server) return;
        report("ns_per_iteration", seconds * 1e9 / settings_.iterations);
        report("megabits_per_second",
               (role_ == Role::client ? 16e-6 : 8e-6) * settings_.size * settings_.iterations / seconds);
        report("verified_iterations", settings_.iterations);
    }

private:
    void meet() {
        for (const int stage = ++own_.stage; other_.stage < stage;) usleep(100);
    }
    void post_receive() { pair_.receive(region_.slice(settings_.size)); }

    void add_kernel(std::size_t trip) {
        kernel_.heard = role_ == Role::loopback ? trip : 2 * trip + (role_ == Role::server ? 1 : 0);
        kernel_.made = kernel_.heard + 1;
        launch(stream_, kernel_);
    }

    template <class Fill>
    void fire(Fill fill) {
        if (settings_.cpu_driven == 0) return stream_.submit(fill(list_));
        stream_.launch([this, fill] { fill(list_).run(patience); });
    }

    void add_trip(std::size_t trip) {
        if (role_ == Role::server) fire([this](List& list) -> List& { return list.wait(receives_); });
        add_kernel(trip);
        fire([this](List& list) -> List& {
            list.send(pair_, send_).wait(sends_);
            return role_ == Role::server ? list : list.wait(receives_);
        });
    }

    const Settings& settings_;
    Role role_;
    Offer& own_;
    const Offer& other_;
    std::size_t header_ = settings_.rc != 0 ? 0 : 40;
    ProtectionDomain domain_{open_mlx5()};
    triggered::Memory buffers_{2 * settings_.size + header_};
    triggered::Memory state_{4 + settings_.compute};
    MemoryRegion region_ = buffers_.region(domain_);
    AddressHandle route_;
    triggered::QueuePair pair_{domain_,
                               {.transport = settings_.rc != 0 ? Transport::rc : Transport::ud,
                                .send_depth = static_cast<std::uint32_t>(settings_.batch),
                                .receive_depth = static_cast<std::uint32_t>(2 * settings_.batch)},
                               settings_.placement()};
    triggered::CompletionQueue sends_ = pair_.sends();
    triggered::CompletionQueue receives_ = pair_.receives();
    Work send_ = Work::send(region_.slice(0, settings_.size));
    Kernel kernel_{};
    List list_;
    triggered::Stream stream_ = make_stream();
};

void ping_pong(const Settings& settings) {
    const Pages<Offer> offers(2, MAP_SHARED);
    Children children;
    children.start([&] { Player(settings, Role::server, offers[0], offers[1]).play(); });
    children.start([&] { Player(settings, Role::client, offers[1], offers[0]).play(); });
    children.join();
}

// From the CPU's store that releases a blocked stream, until it sees the stream's answer. No NIC takes part.
void poll_latency(const Settings& settings) {
    constexpr std::size_t gate = 0, arrived = 64, answer = 128;
    triggered::Memory flags(256, settings.placement());
    List list;
    triggered::Stream stream = make_stream();
    const auto await = [&](std::size_t word, std::uint32_t value) {
        for (unsigned spins = 1; flags.load(word) != value; ++spins) {
            if (spins % 1024 == 0) sched_yield();
        }
    };
    std::vector<double> seconds;
    for (std::uint32_t n = 1; n <= settings.iterations; ++n) {
        list.write_value(flags, arrived, n).wait_value(flags, gate, Condition::at_least, n, settings.flush != 0);
        (settings.fence != 0 ? list.fence() : list).write_value(flags, answer, n);
        settings.cpu_driven != 0 ? stream.launch([&] { list.run(patience); }) : stream.submit(list);
        await(arrived, n);
        if (flags.load(answer) == n) throw std::runtime_error("the stream did not wait");
        seconds.push_back(seconds_of([&] {
            flags.store(gate, n);
            await(answer, n);
        }));
        stream.synchronize(patience);
    }
    report("ns_per_iteration", median(seconds) * 1e9);
}

// Every send that is timed is also fired, and must complete.
void prepare(const Settings& settings) {
    constexpr std::uint32_t burst = 256;
    const ProtectionDomain domain(open_mlx5());
    const MemoryRegion region = MemoryRegion::allocate(domain, 8);
    triggered::QueuePair pair(domain, {.send_depth = burst, .receive_depth = burst});
    pair.connect(pair.address());
    const Slice bytes = region.slice();
    List list;
    std::vector<double> seconds;
    for (std::size_t round = 0; round < settings.iterations; ++round) {
        for (std::uint32_t i = 0; i < burst; ++i) pair.receive(bytes);
        seconds.push_back(seconds_of([&] {
            for (std::uint32_t i = 0; i < burst; ++i) list.send(pair, Work::send(bytes).id(i));
        }));
        for (std::uint32_t i = 0; i < burst; ++i) list.wait(pair.sends()).wait(pair.receives());
        list.run(patience);
        if (pair.sends().retire() + pair.receives().retire() != 2 * burst) throw std::runtime_error("work was lost");
    }
    report("ns_per_iteration", median(seconds) * 1e9 / burst);
    report("operations_per_batch", List().send(pair, std::vector<Work>(burst)).operations().size());
    report("operations_per_wait", List().wait(pair.sends()).operations().size());
}

void run(std::span<char*> arguments) {
    if (arguments.size() < 2) throw std::invalid_argument(usage);
    const std::string_view mode = arguments[1];
    const Settings settings(arguments.subspan(2));
    if (mode == "ping-pong") return ping_pong(settings);
    if (mode == "poll") return poll_latency(settings);
    if (mode == "prepare") return prepare(settings);
    if (mode != "loopback") throw std::invalid_argument(usage);
    Offer offer{};
    Player(settings, Role::loopback, offer, offer).play();
}

}  // namespace
}  // namespace anyverbs::bench

int main(int argc, char** argv) {
    return anyverbs::bench::exit_status_of([&] { anyverbs::bench::run({argv, static_cast<std::size_t>(argc)}); });
}
