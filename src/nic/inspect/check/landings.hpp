// Memory that the NIC is going to write: the buffers of reads, atomics and receives, from their post until they are
// polled. Tells whether the program has changed one meanwhile, and says nothing where the NIC may have.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>

namespace anyverbs::nic::check {

class Checker;

enum class Change : std::uint8_t {
    none,
    by_program,
    by_program_or_peer,  // A peer on this host can write to a region by itself, and leaves no trace of where.
};

class Landings {
public:
    struct Claim {
        ibv_sge entry;
        std::uint64_t start;        // In our address space.
        std::uint64_t peer_writes;  // Their count at the post.
        std::uint32_t skipped;      // Bytes at the front, which are not watched.
        std::uint32_t head_length;  // Watched from there on, as are the last few bytes. Zero if nothing is.
        std::uint64_t head;
        std::uint64_t tail;
    };

    explicit Landings(Checker& checker) noexcept : checker_(checker) {}

    // Nothing if the entry names no memory of a region.
    std::optional<Claim> claim(const ibv_sge& entry, std::uint32_t skipped, std::uint32_t longest_head);
    void release(std::uint64_t start) noexcept;
    // Just before the NIC writes its first `reach` bytes. What lies beyond them can do no harm.
    [[nodiscard]] Change change_in(const Claim& claim, std::uint64_t reach) const noexcept;

    void on_peer_write() noexcept { ++peer_writes_; }
    // The NIC will write to memory that we cannot place, at a time that we cannot tell.
    void lose_track() noexcept { has_lost_track_ = true; }

private:
    struct Area {
        std::uint64_t end;
        std::uint32_t claims;
        bool is_shared;  // Claims have overlapped, so the NIC's work for one can change another.
    };

    bool occupy(std::uint64_t start, std::uint64_t end);
    [[nodiscard]] std::optional<std::uint64_t> digest_of(const ibv_sge& entry, std::uint32_t offset,
                                                         std::uint32_t length) const noexcept;

    Checker& checker_;
    std::pmr::unsynchronized_pool_resource pool_;
    std::pmr::map<std::uint64_t, Area> areas_{&pool_};  // By address. No two overlap.
    std::uint64_t peer_writes_ = 0;
    bool has_lost_track_ = false;
};

}  // namespace anyverbs::nic::check
