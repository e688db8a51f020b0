// Moves an array from one process to another by RDMA write.
#include <anyverbs/anyverbs.hpp>
#include <cstdio>
#include <numeric>
#include <vector>

#include "processes.hpp"

namespace av = anyverbs;

void server(Line line) {
    av::Listener listener = av::listen("", 0);
    line.tell(listener.local_address().port);
    av::Connection peer = listener.accept();

    std::vector<int> numbers(1000);
    const av::MemoryRegion region(peer.domain(), numbers, av::Access::remote_write);
    peer.send(region.remote());
    peer.receive();  // A message arrives after the data of earlier writes.
    std::printf("The sum is %d, by %s (%s).\n", std::accumulate(numbers.begin(), numbers.end(), 0),
                peer.domain().device().info().name.c_str(), to_string(av::backend()).c_str());
}

void client(Line line) {
    av::Connection peer = av::connect("", line.hear<std::uint16_t>());

    std::vector<int> numbers(1000);
    std::iota(numbers.begin(), numbers.end(), 1);
    const av::MemoryRegion region(peer.domain(), numbers);
    peer.write(region, peer.receive_remote());
    peer.send("done");
}

int main() { return in_two_processes(server, client); }
