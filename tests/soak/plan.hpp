// What a session is like, and the script of operations that each of its two ends sends. All follows from a seed, so
// each end knows what the other will do.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <string>

#include "soak/dice.hpp"

namespace anyverbs::soak {

enum class Type : std::uint8_t { rc, uc, ud, xrc, dc, srd, raw };
inline constexpr std::array type_names{"RC", "UC", "UD", "XRC", "DC", "SRD", "Raw"};

// In the order of the devices.
enum class Nic : std::uint8_t { mlx5, efa, generic };

// How the two ends reach each other.
enum class Path : std::uint8_t { one_host, simulated_hosts, roce };
inline constexpr std::array path_names{"on one host", "between simulated hosts", "over RoCE"};

// What a lane allows its sessions.
struct Setting {
    Path path;
    bool has_workers;           // Its devices give each completion queue a worker of the NIC, and not all the same one.
    bool has_frames;            // Its ends are two processes on one Ethernet port.
    std::uint32_t stream_odds;  // One session in so many is a stream, or none if it is 0.
};

// What a session may have besides its type. The report counts each.
enum class Trait : std::uint8_t { own_thread, group, simulated_hosts, devx, dma_buf, managed, stream };
inline constexpr std::array trait_names{
    "A thread's own queues", "Workers joined in a group", "Simulated hosts", "DevX queue pair",
    "dma-buf region",        "Connection manager",        "Long stream"};

// What one end does to its own objects in the middle of the traffic.
enum class Mishap : std::uint8_t { none, deregister, fail, reset, destroy };
inline constexpr std::array mishap_names{"none", "deregistrations", "moves to ERR", "resets", "destructions"};

// What one end does to the addresses of its region. The traffic goes on as if it had not.
enum class Remap : std::uint8_t { none, move, unmap, replace, empty, protect };
inline constexpr std::array remap_names{"none", "mremap", "munmap", "MAP_FIXED", "MADV_DONTNEED", "mprotect"};

struct Operation {
    [[nodiscard]] bool is_send() const { return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM; }
    [[nodiscard]] bool is_write() const { return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM; }
    [[nodiscard]] bool is_read() const { return opcode == IBV_WR_RDMA_READ; }
    [[nodiscard]] bool fetches() const { return !is_send() && !is_write(); }
    [[nodiscard]] bool is_atomic() const { return fetches() && !is_read(); }
    [[nodiscard]] bool takes_receive() const { return is_send() || opcode == IBV_WR_RDMA_WRITE_WITH_IMM; }
    [[nodiscard]] bool has_immediate() const { return takes_receive() && opcode != IBV_WR_SEND; }

    std::uint32_t index;  // Also its wr_id and its immediate data.
    ibv_wr_opcode opcode;
    std::uint32_t length;
    std::uint32_t cell;    // The part of the window that it lies in.
    std::uint32_t offset;  // In the peer's window.
    std::uint32_t split;   // Unless 0, where its second gather entry starts.
    const std::uint8_t* payload;
    std::uint64_t operand;
    std::uint64_t swap;
    bool signalled;
    bool is_inline;
};

struct Plan {
    static constexpr std::uint32_t inline_bytes = 32;
    // A window's cell 0 has words for compare-and-swap, then as many for fetch-and-add. No write touches them. After
    // it come `depth` cells of the longest length.
    static constexpr std::uint32_t atomic_bytes = 64;
    static constexpr std::uint32_t devx_receives = 64;
    static constexpr std::uint8_t rnr_timer = 6;

    Plan() = default;
    Plan(std::uint64_t from_seed, Setting setting);

    [[nodiscard]] bool reliable() const { return type != Type::uc && !is_datagram(); }
    [[nodiscard]] bool is_datagram() const { return type == Type::ud || type == Type::raw; }
    [[nodiscard]] bool ordered() const { return type != Type::srd; }
    [[nodiscard]] bool on_wire() const { return path == Path::roce; }
    [[nodiscard]] bool has(Trait trait) const;
    // Numbers are reused, so each session has its own key and sequence, by which it refuses the strays of an earlier
    // one.
    [[nodiscard]] std::uint32_t qkey() const { return seed >> 33; }
    [[nodiscard]] std::uint32_t psn() const { return seed & 0xffffff; }
    // Only on the wire does a peer that is stopped, or short of a core, use up the retries.
    [[nodiscard]] std::uint8_t timeout() const { return on_wire() ? 17 : path == Path::one_host ? 10 : 14; }
    [[nodiscard]] Operation operation(unsigned end, std::uint32_t index) const;
    [[nodiscard]] std::string describe() const;

    std::uint64_t seed;
    Path path;
    Type type;
    Nic nic;
    std::array<bool, 2> shareable;
    std::array<bool, 2> dma_buf;
    std::array<bool, 2> devx;
    bool managed;     // The connection manager connects it.
    bool stream;      // It is long and deep, and its operations are small.
    bool own_thread;  // Each end is made and used by one thread only.
    bool thread_domain;
    bool joins;  // Each end joins its worker to those of other sessions, in mid-traffic.
    std::uint32_t join_after;
    bool builders;
    bool shared_receives;
    bool credits;  // A sender waits for receives. Otherwise it meets RNR.
    ibv_mtu mtu;
    std::uint32_t operations;  // From each end.
    std::uint32_t run;         // So many operations in a row are all messages, or all one-sided.
    std::uint32_t longest;
    std::uint32_t window;  // The bytes of each end that the other reads and writes.
    std::uint32_t depth;
    std::uint32_t receives;
    Mishap mishap;
    unsigned mishap_end;
    std::uint32_t mishap_after;  // Operations posted.
    std::array<Remap, 2> remaps;
    std::uint32_t remap_after;
    bool patient;  // A survivor waits for the NIC to fail its work, rather than flushing it.

private:
    void choose_objects(Dice& dice, Setting setting);
    void choose_traffic(Dice& dice, Setting setting);
    void choose_troubles(Dice& dice);
};

// Random bytes, from which payloads and the first contents of a window are cut.
const std::uint8_t* random_bytes(std::uint64_t choice);

}  // namespace anyverbs::soak
