// Gloo's collectives over its ibverbs transport, with every element checked. The hosts meet in the current folder.

#include <gloo/allgather_ring.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/broadcast_one_to_all.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Context = std::shared_ptr<gloo::Context>;
using Values = std::vector<std::uint64_t>;

int number_from(const char* variable) {
    const char* text = std::getenv(variable);
    if (text == nullptr) throw std::runtime_error(std::string(variable) + " is not set; use anyverbs run --hosts");
    return std::stoi(text);
}

Values contribution(int rank, int count) {
    Values values(count);
    for (int i = 0; i < count; ++i) values[i] = (i + 1) * 0x9e3779b97f4a7c15 * (2 * rank + 1) + count;
    return values;
}

std::size_t check(const std::string& what, const Values& received, const Values& expected) {
    if (received != expected) throw std::runtime_error(what + " of " + std::to_string(expected.size()) + " is wrong");
    return received.size() * sizeof(Values::value_type);
}

// Gloo aborts if a buffer is destroyed before its send has completed, and its own barrier does not wait for that.
// Sends complete in order, so waiting for the barrier's covers the collective before it too.
struct DrainingBarrier : gloo::BarrierAllToAll {
    using BarrierAllToAll::BarrierAllToAll;

    void run() override {
        BarrierAllToAll::run();
        for (const auto& buffer : sendBuffers_) buffer->waitSend();
    }
};

// An algorithm's buffers must outlive what the other hosts still send to them.
void run_together(gloo::Algorithm&& algorithm, gloo::Algorithm& barrier) {
    algorithm.run();
    barrier.run();
}

template <template <typename> class Allreduce>
std::size_t allreduce(const Context& context, int count, gloo::Algorithm& barrier) {
    Values values = contribution(context->rank, count);
    run_together(Allreduce<std::uint64_t>(context, {values.data()}, count), barrier);
    Values sums(count);
    for (int rank = 0; rank < context->size; ++rank) {
        const Values terms = contribution(rank, count);
        for (int i = 0; i < count; ++i) sums[i] += terms[i];
    }
    return check("an allreduce", values, sums);
}

std::size_t allgather(const Context& context, int count, gloo::Algorithm& barrier) {
    const Values own = contribution(context->rank, count);
    Values gathered(own.size() * context->size);
    run_together(gloo::AllgatherRing<std::uint64_t>(context, {own.data()}, gathered.data(), count), barrier);
    Values all;
    for (int rank = 0; rank < context->size; ++rank) {
        const Values part = contribution(rank, count);
        all.insert(all.end(), part.begin(), part.end());
    }
    return check("an allgather", gathered, all);
}

std::size_t broadcast(const Context& context, int count, gloo::Algorithm& barrier) {
    Values values = contribution(context->rank, count);
    run_together(gloo::BroadcastOneToAll<std::uint64_t>(context, {values.data()}, count), barrier);
    return check("a broadcast", values, contribution(0, count));
}

}  // namespace

int main() try {
    auto device = gloo::transport::ibverbs::CreateDevice({.name = "", .port = 1, .index = 0});
    auto context =
        std::make_shared<gloo::rendezvous::Context>(number_from("ANYVERBS_HOST"), number_from("ANYVERBS_HOSTS"));
    gloo::rendezvous::FileStore store(".");
    context->connectFullMesh(store, device);
    DrainingBarrier barrier(context);

    std::size_t checked = 0;
    for (const int count : {1, 1000, 8193, 1 << 19}) {
        checked += allreduce<gloo::AllreduceRingChunked>(context, count, barrier);
        checked += allreduce<gloo::AllreduceHalvingDoubling>(context, count, barrier);
        checked += allgather(context, count, barrier);
        checked += broadcast(context, count, barrier);
    }
    std::cout << "checked " << checked << " bytes\n";
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
