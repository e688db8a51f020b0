// The tests' kernels. CPU threads run these very functions, and kernels.cu runs them on a GPU.
#pragma once

#include "anyverbs/triggered_kernel.hpp"

namespace anyverbs::test {

struct Job {
    enum class Kind { run_list, crowd, each_request, bad_key, unordered_crowd };
    static constexpr std::uint32_t rounds = 50;
    // Each side's memory, in 8-byte words: the shared counter, then three for each round of each thread.
    static constexpr std::uint32_t counter = 0;
    ANYVERBS_ANYWHERE static std::uint64_t slot(std::uint32_t thread, std::uint32_t round) {
        return 1 + 3 * (std::uint64_t{thread} * rounds + round);
    }

    Kind kind;
    triggered::KernelList list;
    triggered::KernelQueue queue;
    triggered::Place local;
    triggered::Place remote;
    std::uint64_t* words;    // The local memory.
    std::uint32_t* results;  // One for each thread: an Outcome, and a syndrome above it.

    ANYVERBS_ANYWHERE void run(std::uint32_t thread) const {
        const triggered::Outcome outcome = kind == Kind::run_list          ? list.run()
                                           : kind == Kind::crowd           ? crowd(thread)
                                           : kind == Kind::unordered_crowd ? unordered_crowd(thread)
                                           : kind == Kind::each_request    ? each_request()
                                                                           : bad_key();
        const std::uint32_t syndrome = outcome == triggered::Outcome::failed ? queue.syndrome() : 0;
        results[thread] = syndrome << 8 | static_cast<std::uint32_t>(outcome);
    }

    [[nodiscard]] ANYVERBS_ANYWHERE triggered::Outcome crowd(std::uint32_t thread) const {
        triggered::KernelQueue::Ticket last = 0;
        for (std::uint32_t round = 0; round < rounds; ++round) {
            const std::uint64_t at = slot(thread, round);
            words[at] = 1000 + at;
            queue.write(local + 8 * at, remote + 8 * at, 8);
            queue.write_value(~at, remote + 8 * (at + 1));
            last = queue.fetch_add(local + 8 * (at + 2), remote + 8 * counter, 1);
        }
        return queue.wait(last);
    }

    // What SRD has: no atomics, and no order but by waiting.
    [[nodiscard]] ANYVERBS_ANYWHERE triggered::Outcome unordered_crowd(std::uint32_t thread) const {
        triggered::Outcome outcome = triggered::Outcome::done;
        for (std::uint32_t round = 0; round < rounds && outcome == triggered::Outcome::done; ++round) {
            const std::uint64_t at = slot(thread, round);
            words[at] = 1000 + at;
            queue.write(local + 8 * at, remote + 8 * at, 8);
            outcome = queue.wait(queue.write_value(~at, remote + 8 * (at + 1)));
            if (outcome == triggered::Outcome::done)
                outcome = queue.wait(queue.read(local + 8 * (at + 2), remote + 8 * at, 8));
        }
        return outcome;
    }

    [[nodiscard]] ANYVERBS_ANYWHERE triggered::Outcome each_request() const {
        words[0] = 0x1122334455667788;
        queue.send(local, 8);
        queue.send(local, 0, 71);
        queue.write(local, remote + 64, 8, 72);
        queue.compare_swap(local + 8, remote + 64, words[0], 99);
        if (const auto outcome = queue.wait(queue.read(local + 16, remote + 64, 8));
            outcome != triggered::Outcome::done) {
            return outcome;
        }
        words[3] = words[2] + 1;  // The kernel itself sees what was read.
        return triggered::Outcome::done;
    }

    // More than the queue holds follow the one that fails.
    [[nodiscard]] ANYVERBS_ANYWHERE triggered::Outcome bad_key() const {
        const auto sound = queue.write(local, remote, 8);
        auto last = queue.write(local, {remote.address, remote.key ^ 0x5500}, 8);
        for (int i = 0; i < 40; ++i) last = queue.write(local, remote, 8);
        const triggered::Outcome outcome = queue.wait(last);
        return queue.wait(sound) == triggered::Outcome::done ? outcome : triggered::Outcome::timed_out;
    }
};

}  // namespace anyverbs::test

// Returns a cudaError_t.
extern "C" int launch_job(const anyverbs::test::Job* job, unsigned threads, void* stream);
