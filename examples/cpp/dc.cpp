// One DC initiator writes to several targets, with no connection to any. It needs an mlx5 device.
#include <anyverbs/anyverbs.hpp>
#include <cstdio>
#include <vector>

#include "processes.hpp"

namespace av = anyverbs;

constexpr int target_count = 3;

// A real mlx5 card if there is one, and otherwise the software NIC's.
av::Device open_mlx5() {
    for (const av::DeviceInfo& info : av::devices()) {
        av::Device device = av::Device::open(info.name);
        if (av::mlx5::is_supported(device)) return device;
    }
    av::use(av::Backend::mlx5);
    return av::Device::open();
}

void targets(Line line) {
    const av::ProtectionDomain domain(open_mlx5());
    const av::CompletionQueue completions(domain.device());
    const av::SharedReceiveQueue receives(domain);
    const auto region = av::MemoryRegion::allocate(domain, target_count * sizeof(int), av::Access::remote_write);

    std::vector<av::QueuePair> all;
    for (int i = 0; i < target_count; ++i) {
        const av::QueuePairOptions options{
            .transport = av::Transport::dc_target, .shared_receives = &receives, .key = 0xc0ffee00U + i};
        line.tell(all.emplace_back(domain, completions, options).address());
        line.tell(region.remote(i * sizeof(int), sizeof(int)));
    }
    line.meet();
    for (int i = 0; i < target_count; ++i) std::printf("Target %d got %d.\n", i, region.as<int>()[i]);
}

void initiator(Line line) {
    const av::ProtectionDomain domain(open_mlx5());
    av::CompletionQueue completions(domain.device());
    av::QueuePair pair(domain, completions, {.transport = av::Transport::dc_initiator});
    const auto region = av::MemoryRegion::allocate(domain, sizeof(int));

    for (int i = 0; i < target_count; ++i) {
        const av::AddressHandle target(domain, line.hear<av::Address>());
        region.as<int>()[0] = 100 * (i + 1);
        pair.post(av::Work::write(region, line.hear<av::RemoteBuffer>()).to(target)).check();
        completions.next().check();
    }
    line.meet();
}

int main() { return in_two_processes(targets, initiator); }
