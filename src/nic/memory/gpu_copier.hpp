// Copies to and from GPU memory that cannot be mapped, through CUDA, on a thread of its own and in the order asked.
//
// Any call of CUDA may block until a kernel ends, and that kernel may be waiting for the NIC. So no thread that holds a
// lock calls CUDA, and none waits for this thread once it is late. The work that needs it is then tried again later.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "nic/base/system.hpp"
#include "nic/memory/cuda_driver.hpp"

namespace anyverbs::nic {

// For any thread. It takes no other lock while it holds its own.
class GpuCopier {
public:
    // Copies are numbered from 1.
    using Ticket = std::uint64_t;
    static constexpr std::uint32_t longest_copy = 1 << 20;

    struct Target {
        cuda::Range range;
        void* stream = nullptr;
        std::uint32_t generation = 0;
        std::atomic<bool> has_failed{false};
    };

    // These two without any lock. The second waits for the copies that are left.
    void open(Target& target);
    void close(Target& target) noexcept;
    // Its memory has been freed, a copy has failed, or it is of the parent process.
    [[nodiscard]] bool is_lost(const Target& target) const noexcept {
        return target.has_failed || target.generation != generation_;
    }
    // A key's publication orders it.
    [[nodiscard]] bool is_in_use() const noexcept { return targets_.load(std::memory_order_relaxed) != 0; }

    // Takes the bytes, and leaves them to land later. False if there is no memory for them.
    bool write(Target& target, std::uint64_t address, const std::byte* from, std::uint32_t length) noexcept;
    // False if the copy has failed or is late. For a queue pair that takes a message in pieces, it reads ahead.
    bool read(Target& target, std::uint64_t address, std::byte* to, std::uint32_t length,
              std::uint32_t for_qpn) noexcept;
    // Call it before a message's first byte is read: the program may have changed what was read ahead until then.
    void begin_message(std::uint32_t length) noexcept {
        ++changes_;
        likely_length_ = length;
    }
    // Whether this thread's last failure to read was only for lateness. Asking clears it.
    static bool take_lateness() noexcept;

    // It ends a message: later writes are not joined to those before.
    [[nodiscard]] Ticket newest() noexcept { return sealed_ = queued_.load(); }
    // False if it is late, and has not made that copy yet.
    [[nodiscard]] bool await(Ticket ticket) const noexcept;
    [[nodiscard]] bool is_late() const noexcept;
    // Without any lock, and however long it takes. CUDA cannot take a copy back, and a card writes nothing to a buffer
    // after its work has failed.
    void drain() const noexcept;

    // CUDA does not survive a fork.
    void after_fork_child() noexcept;

private:
    static constexpr std::uint32_t staging_size = 4 * longest_copy;  // What is read ahead lies after it.
    static constexpr std::uint32_t pinned_size = staging_size + longest_copy;
    static constexpr std::uint64_t least_patience_ns = 200'000'000;

    struct Job {
        Target* target;
        std::uint64_t address;
        std::uint32_t length;
        bool is_write;
        std::byte* to;     // Of a read, while its caller waits.
        std::byte* bytes;  // Null asks for a place in the staging area.
        std::uint64_t staging_end;
        std::vector<std::byte> spill;  // Holds the bytes if the staging area was full.
    };
    struct ReadAhead {
        std::mutex mutex;  // Only ever tried.
        std::uint32_t qpn = 0;
        std::uint64_t next = 0;    // The address after the last piece.
        std::uint64_t streak = 0;  // How much has been read in sequence.
        std::uint64_t changes = 0;
        std::span<const std::byte> left;  // The bytes from `next` on, unless there have been more changes.
    };
    struct Shared {
        ReadAhead ahead;
        std::mutex mutex;
        std::condition_variable news;
        std::deque<Job> jobs;
        std::map<unsigned long long, void*> streams;  // By context. To destroy one, its context would have to be alive.
        std::uint64_t staged = 0;                     // These two count bytes of the staging area.
        std::uint64_t released = 0;
        std::size_t taken = 0;  // Jobs that are being carried out.
        pthread_t last_writer{};
        std::optional<pthread_t> thread;  // While there is a target.
    };

    // Zero if there is no memory.
    Ticket add(Job job, const std::byte* from) noexcept;
    bool join_last(const Job& job) noexcept;
    bool await_read(Job job) noexcept;
    void await_work(std::unique_lock<std::mutex>& lock) const noexcept;
    void serve() noexcept;
    static void carry_out(const std::vector<Job*>& batch) noexcept;

    std::atomic<std::uint32_t> targets_{0};
    std::uint32_t generation_ = 0;
    std::atomic<Ticket> queued_{0};
    std::atomic<Ticket> done_{0};
    std::atomic<Ticket> sealed_{0};
    std::atomic<std::uint64_t> changes_{0};
    std::atomic<std::uint32_t> likely_length_{0};
    std::atomic<std::uint64_t> busy_since_ns_{0};
    std::atomic<std::uint64_t> patience_ns_{least_patience_ns};
    Mapping staging_;  // Unpinning it would wait for every kernel, so it stays.
    Shared shared_;
};

}  // namespace anyverbs::nic
