// SRD delivers each message once but in any order, so these carry their place as an immediate. It needs an EFA device.
#include <anyverbs/anyverbs.hpp>
#include <cstdio>
#include <string>

#include "processes.hpp"

namespace av = anyverbs;

constexpr std::size_t letter_count = 12;

// A real EFA if there is one, and otherwise the software NIC's.
av::Device open_efa() {
    for (const av::DeviceInfo& info : av::devices()) {
        av::Device device = av::Device::open(info.name);
        if (av::efa::is_supported(device)) return device;
    }
    av::use(av::Backend::efa);
    return av::Device::open();
}

struct Side {
    av::ProtectionDomain domain{open_efa()};
    av::CompletionQueue completions{domain.device()};
    av::QueuePair pair{domain, completions, {.transport = av::Transport::srd}};
};

void receiver(Line line) {
    Side side;
    const auto slots = av::MemoryRegion::allocate(side.domain, letter_count);
    for (std::size_t i = 0; i < letter_count; ++i) side.pair.post(av::Receive(slots.slice(i, 1), i)).check();
    line.tell(side.pair.address());

    std::string text(letter_count, '?');
    for (std::size_t i = 0; i < letter_count; ++i) {
        const av::Completion received = side.completions.next().check();
        text.at(received.immediate().value_or(letter_count)) = slots.as<char>()[received.id()];
    }
    std::printf("%s\n", text.c_str());
    line.meet();
}

void sender(Line line) {
    Side side;
    const av::AddressHandle peer(side.domain, line.hear<av::Address>());
    std::string text = "in any order";
    const av::MemoryRegion region(side.domain, text);
    for (std::uint32_t i = 0; i < letter_count; ++i) {
        side.pair.post(av::Work::send(region.slice(i, 1)).immediate(i).to(peer)).check();
    }
    for (std::size_t i = 0; i < letter_count; ++i) side.completions.next().check();
    line.meet();
}

int main() { return in_two_processes(receiver, sender); }
